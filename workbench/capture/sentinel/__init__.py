"""What is done at every backward and every step, also while the recorder rests."""
