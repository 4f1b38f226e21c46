"""The checks that need the graph or the values, and so cannot wait for diagnosis."""
