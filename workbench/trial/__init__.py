"""Tries a repair in other processes.

A failed cell has already changed the weights, and most repairs edit an earlier cell, so the only fair trial is a replay.
A trial is a `plan` of replays, which `compare` runs and turns into a `verdict`.
"""
