"""Runs a Python module in a process that reads the user's files and changes none of them.

It knows nothing of repairs or traces. Two layers do the work:

- The operating system refuses every write outside the sandbox's folder (`enforcement`). That holds for native code and
  for child processes too.
- A program that is refused its first checkpoint would not get far. So the usual ways to write from Python are redirected
  (`redirects`) to copies in a scratch folder (`scratch`), where the program finds them again.

`process.Sandbox` is the way in.
"""
