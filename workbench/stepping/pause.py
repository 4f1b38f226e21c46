"""What a front end is given while the program is held."""

from collections.abc import Callable
from typing import NamedTuple

from workbench.trace.waypoints import Readings


class Pause(NamedTuple):
    where: str
    """Completes the sentence that begins with 'Paused'."""
    reason: str
    """Sentences about a write or a finding, or ''."""
    read: Callable[[str], Readings]
    """Returns the tensors whose names contain a text. It has to be called on the thread that is held."""
