"""What is done with a repair once a finding has proposed it.

`trial` tries it. A failed cell has already changed the weights, and most repairs edit an earlier cell, so the only fair trial
is a `plan` of replays, which `judge` turns into a `verdict`. `patch` carries it into a file, and `rebuilding` into a notebook.
"""
