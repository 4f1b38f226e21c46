"""What runs the user's code: an IPython shell (`cells`), Python itself (`script`), or a launcher of several (`rank`).

These are no part of `notebook/` or `command/`, because `record()` and a replay run under any of them too.
"""
