"""What several kinds of finding use, named for its subject. Nothing here imports a kind."""
