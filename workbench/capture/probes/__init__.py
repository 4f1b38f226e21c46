"""The checks that need the real graph or the values, and so cannot wait for diagnosis. `recorder.py` lists them."""
