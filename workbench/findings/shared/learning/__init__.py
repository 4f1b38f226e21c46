"""What the kinds share that answer "why does it not learn?"."""
