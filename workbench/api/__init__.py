"""What a program may rely on, as docs/api.md describes it. The package exports it."""
