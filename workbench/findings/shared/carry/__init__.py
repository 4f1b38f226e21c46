"""A graph that passes from one iteration into a later one. It is behind most `stale` and `freed` findings in a loop."""
