"""Edits that turn a write into an operation that makes a new tensor. Changed tensors and refused writes both use them."""
