"""What protects the user's files where namespaces cannot.

- The usual ways to write from Python are redirected (`redirects`) to copies in a scratch folder (`scratch`), where the
  program finds them again. That works on every system.
- Where Linux has Landlock, it refuses the other writes: those of native code and of child processes (`enforcement`).
"""
