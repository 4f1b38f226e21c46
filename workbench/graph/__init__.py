"""The trace as iterations and as a graph: built, sliced, folded and laid out."""
