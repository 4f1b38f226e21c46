"""Watches which names each cell of a notebook really assigns, which its source does not always tell.

A cell may assign through `exec`, `%run`, `%time` or a function. Only the ids of the values are compared, so nothing is kept
alive and none of the user's code runs.
"""

import weakref
from typing import Any

_watching: "weakref.WeakKeyDictionary[Any, Bindings]" = weakref.WeakKeyDictionary()


class Bindings:
    def __init__(self, shell: Any) -> None:
        self._shell = weakref.proxy(shell)
        self._ids = self._current_ids()
        self.by_cell: dict[int, frozenset[str]] = {}

    def after_cell(self, result: Any) -> None:
        number = getattr(result, "execution_count", None)
        if number is None:
            return  # it has no place in the history, as when `%%capture` runs the rest of its cell
        before = self._ids
        self._ids = self._current_ids()
        self.by_cell[number] = frozenset(name for name, value in self._ids.items() if before.get(name) != value)

    def _current_ids(self) -> dict[str, int]:
        variables = list(self._shell.user_ns.items())
        return {name: id(value) for name, value in variables if type(name) is str and not name.startswith("_")}


def start_watching(shell: Any) -> None:
    _watching[shell] = Bindings(shell)
    shell.events.register("post_run_cell", _watching[shell].after_cell)


def stop_watching(shell: Any) -> None:
    shell.events.unregister("post_run_cell", _watching.pop(shell).after_cell)


def bound_by_cells(shell: Any) -> dict[int, frozenset[str]]:
    """Return the names that each cell was seen to assign. Cells that ran before the watching began are missing."""
    return dict(_watching[shell].by_cell) if shell is not None and shell in _watching else {}
