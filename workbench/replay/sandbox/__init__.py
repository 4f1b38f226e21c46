"""Runs a program in a process that reads the user's files, and is kept from doing harm.

It knows nothing of repairs or traces. There are two kinds of confinement, and `confinement` says what each protects.

- `namespaces/` gives the program its own files, processes and network. That is complete, and needs Linux.
- `redirection/` is what remains where a system has no namespaces or forbids them: Python's writes go to copies.

`process.Sandbox` is the way in.
"""
