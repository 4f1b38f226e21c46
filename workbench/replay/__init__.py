"""Runs a program again in another process, which is kept from doing harm.

`run.replay_in` runs one `job` in a `sandbox` and returns its trace. It knows nothing of repairs, so anything that needs a
second run can use it. The code of the replay's own process is in `inside/`.
"""
