"""A report in a notebook: its outputs, and the widgets that step through it."""
