"""Reads the user's source. What is learnt here was not observed, and is marked so wherever it is shown."""
