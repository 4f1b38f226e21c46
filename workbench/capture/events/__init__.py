"""What the recorder does at a write, a step, a backward and a carry."""
