"""A saved tensor that changed before its backward. It is `stale` where PyTorch noticed, and `silent` where it did not."""
