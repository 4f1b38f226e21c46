"""Takes the recorder's frames out of a traceback, so that it reads as it would have without it."""

from pathlib import Path
from types import TracebackType

from workbench.capture.autograd_errors import with_causes

STAND_IN = "<recorded call>"
"""The name of the frames that `stacks.stand_in_for` makes."""

_CAPTURE_FOLDER = str(Path(__file__).parent)
WIRE_FILES = {str(Path(_CAPTURE_FOLDER, "hooks", name)) for name in ("wires.py", "tripwires.py")}
"""Their frames are left out of every stack, so that a call has the same site at rest as when it is watched."""


def hide_our_frames(error: BaseException | None) -> None:
    """Remove the recorder's frames from the traceback of an error, and from those of the errors that led to it."""
    for link in with_causes(error):
        entries = entries_of(link.__traceback__)
        for entry, following in zip(entries, [*entries[1:], None], strict=False):
            entry.tb_next = following


def start_at_users_frame(error: BaseException) -> None:
    """Remove the recorder's frames from an error that one of them is handling, and is about to raise again."""
    entries = entries_of(error.__traceback__)
    for entry, following in zip(entries, [*entries[1:], None], strict=False):
        entry.tb_next = following
    error.__traceback__ = entries[0] if entries else None


def entries_of(entry: TracebackType | None) -> list[TracebackType]:
    """Return the entries of a traceback, outermost first, without those of the recorder."""
    entries: list[TracebackType] = []
    while entry is not None:
        code = entry.tb_frame.f_code
        is_ours = code.co_filename.startswith(_CAPTURE_FOLDER) or code.co_name == STAND_IN
        if not is_ours:
            entries.append(entry)
        elif len(entries) > 2 and entries[-1].tb_frame.f_code.co_name == "handle_torch_function":
            del entries[-2:]  # the detour to the mode, after which the same function was called again
        entry = entry.tb_next
    return entries
