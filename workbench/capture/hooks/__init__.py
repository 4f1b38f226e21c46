"""How control reaches the recorder: a function mode, and the patches that make up for what that misses."""
