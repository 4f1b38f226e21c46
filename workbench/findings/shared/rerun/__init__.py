"""Running a part of the forward pass later, or again, so that it belongs to the current weights."""
