"""What can be found in a trace. Each kind of finding has a folder with its detection, its sentences and its repairs.

Those folders are in `kinds/`, and `shared/` has what several of them use. The modules here know no particular kind.
"""
