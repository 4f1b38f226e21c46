"""Folds the autograd graph into something small enough to draw, and lays it out."""
