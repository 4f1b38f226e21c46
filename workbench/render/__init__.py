"""Puts faults into words and pictures."""
