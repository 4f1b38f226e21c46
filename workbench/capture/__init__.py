"""Watches a running program and writes a trace. The only package that imports torch."""
