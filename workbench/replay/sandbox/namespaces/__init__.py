"""Confinement by Linux's namespaces, which needs no privileges.

`isolation` gives a sandbox its own users and processes, once. `network` and `view` give each job its own network and files.

bubblewrap packages the same calls, but pip cannot install it, and Ubuntu 22.04 and Debian 12 have releases without overlays.
"""
