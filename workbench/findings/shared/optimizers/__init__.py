"""Which optimizer a backward is meant for, and the repair that limits the backward to that optimizer's weights."""
