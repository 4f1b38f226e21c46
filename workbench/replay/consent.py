"""Asks the user before a replay does what they have not agreed to: running unconfined, or running unrelated cells."""

import sys
from collections.abc import Callable

from workbench.hosts.cells import running_shell
from workbench.replay.proposal import Proposal

Tell = Callable[[str], None]


class Declined(Exception):
    """The user has not agreed. The message says how they can."""


def before_starting(proposal: Proposal, opening: str, tell: Tell) -> None:
    """Tell what will be replayed. Raise `Declined` if that needs the user's consent and does not get it."""
    tell(proposal.announcement(opening))
    if proposal.needs_consent and not _agrees("Replay all the same?"):
        raise Declined("Nothing was replayed. To agree to a replay that is not confined, add --allow-unconfined.")


def before_other_cells(proposal: Proposal, tell: Tell) -> Proposal:
    """Return the proposal with every cell that has run, or raise `Declined`."""
    tell(proposal.about_other_cells())
    if not _agrees("The replay did not go as your run did. Replay it again with these cells too?"):
        raise Declined("The other cells were not replayed. If one of them matters, add --allow-other-cells.")
    return proposal.with_other_cells()


def _agrees(question: str) -> bool:
    """Return whether the answer is yes. With nobody to ask, it is not."""
    has_terminal = sys.stdin is not None and not sys.stdin.closed and sys.stdin.isatty()
    if running_shell() is None and not has_terminal:
        return False  # what is piped in is the program's data
    try:
        answer = input(f"{question} [y/N] ")
    except (EOFError, OSError, NotImplementedError):  # the last comes from a kernel that runs with no front end
        return False
    return answer.strip().lower() in ("y", "yes")
