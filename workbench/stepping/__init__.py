"""Follows a run while it goes on, and holds it where the user asks. Importing this loads neither torch nor a widget."""
