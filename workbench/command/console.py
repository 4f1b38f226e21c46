"""Speaks on the standard streams, which the program may have closed or replaced, and a hangup may have taken away."""

import contextlib
import sys

from workbench.hosts.rank import own_rank


def tell(message: str, goes_on: bool = False) -> None:
    """Print a message of the command's own to standard error, after all that the program has printed.

    One that `goes_on` from the last has no heading of its own.
    """
    rank = own_rank()
    label = "" if rank is None else f" (rank {rank})"
    heading = "" if goes_on else f"\nautograd-workbench{label}: "
    flush_output()
    with contextlib.suppress(Exception):
        print(heading + message, file=sys.stderr, flush=True)


def flush_output() -> None:
    with contextlib.suppress(Exception):
        sys.stdout.flush()
