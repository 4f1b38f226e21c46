"""Lets a widget's messages arrive while a cell runs, and keeps them from disturbing that cell.

A subshell of ipykernel 7 is another thread, which takes messages while the main shell is busy. JupyterLab 4.4 began to address
widgets' messages to one, but 4.7 does so only if a setting asks for it. So the kernel is made to pass ours to a subshell,
whatever the front end says. All of this leans on private behaviour, and was checked with ipykernel 7.4.
"""

import threading
from functools import cache
from typing import Any

from workbench.explorer.controls import Controls
from workbench.hosts.cells import running_shell


class ControlsDuringCell(Controls):
    """Makes widgets that hear from the browser while the kernel is busy."""

    def add(self, kind: Any, **traits: Any) -> Any:
        widget = super().add(kind, **traits)
        widget.comm._reply_subshell_for = _subshell_for
        return widget


def _subshell_for(data: object, addressed_to: str | None) -> str:
    """Return the subshell that is to take a message. ipykernel asks this on the one thread that may start a subshell."""
    return _own_subshell() if addressed_to is None else addressed_to


@cache
def _own_subshell() -> str:
    """Start the subshell that serves all of this kernel's live cells."""
    return running_shell().kernel.shell_channel_thread.manager._create_subshell()


class Shield:
    """Undoes two effects that each message on another thread has, until it is removed.

    IPython fires the events that surround a cell, at which matplotlib would show and close a half-drawn figure. And the
    message becomes the owner of what the user's threads and subprocesses print, which would then be missing from the cell.
    """

    def __init__(self, shell: Any) -> None:
        self._events = shell.events
        self._their_trigger = vars(shell.events).get("trigger")
        trigger = shell.events.trigger
        cell_thread = threading.get_ident()
        cell_request = shell.get_parent()

        def trigger_unless_for_a_message(event: str, *args: Any, **kwargs: Any) -> None:
            if threading.get_ident() != cell_thread and event in ("pre_execute", "post_execute"):
                shell.set_parent(cell_request)
            else:
                trigger(event, *args, **kwargs)

        shell.events.trigger = trigger_unless_for_a_message

    def remove(self) -> None:
        vars(self._events).pop("trigger", None)
        if self._their_trigger is not None:
            self._events.trigger = self._their_trigger
