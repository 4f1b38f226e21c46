"""The series of the explorer's plots: how versions and values move from one moment to the next."""
