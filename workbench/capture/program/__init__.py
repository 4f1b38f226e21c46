"""Where the user's program stands, and what it calls its tensors."""
