"""What runs in the process of a replay. Nothing else in `replay/` imports torch."""
