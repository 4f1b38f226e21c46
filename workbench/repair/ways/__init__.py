"""A module for each family of repair. A way yields only the repairs that it is sure of."""
