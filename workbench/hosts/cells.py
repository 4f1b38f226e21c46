"""The cells of a running IPython shell, as sources. The shell is only ever handed in: IPython need not be installed."""

import linecache
import re
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from workbench.trace.records import Source

_MAGIC = re.compile(r"\s*%%gradcheck(?:\s+(?P<options>.*?))?\s*")
_LEADING_BLANK_LINES = re.compile(r"\A(\s*\n)+")
_UP_TO_TIMED_CODE = re.compile(r"(?s:.*?)^%%time.*\n(\s*\n)*", re.MULTILINE)
_UP_TO_OUR_CALL = re.compile(r"\A(?s:.*?)^get_ipython\(\)\.gradcheck\(.*", re.MULTILINE)


class MagicLine(NamedTuple):
    position: int
    """Counts from 0."""
    options: str


def running_shell() -> Any:
    ipython = sys.modules.get("IPython")
    return None if ipython is None else ipython.get_ipython()


def will_be_reloaded(shell: Any, path: Path) -> bool:
    """Tell whether `%autoreload` is on for the module in this file."""
    magics = shell.magics_manager.registry.get("AutoreloadMagics")
    if magics is None or not magics._reloader.enabled:
        return False
    reloader = magics._reloader
    files = {
        name: getattr(sys.modules.get(name), "__file__", None) for name in (*reloader.modules, *reloader.skip_modules)
    }
    mentioned = {name for name, file in files.items() if file and Path(file).resolve() == path}
    return mentioned.isdisjoint(reloader.skip_modules) and (reloader.check_all or bool(mentioned))


def find_magic(lines: Sequence[str]) -> MagicLine | None:
    """Return the `%%gradcheck` of a cell, above which only comments and blank lines may stand."""
    for position, line in enumerate(lines):
        if line.strip() and not line.lstrip().startswith("#"):
            magic = _MAGIC.fullmatch(line)
            return None if magic is None else MagicLine(position, magic.groupdict(default="")["options"])
    return None


class Cells:
    def __init__(self, shell: Any, last: int | None = None) -> None:
        """With `last`, the cells that ran after the one with that number are left out."""
        self._shell = shell
        self._end = None if last is None else last + 1

    def history(self) -> list[Source]:
        """Return every cell that has run, as it was typed, oldest first."""
        typed = getattr(self._shell.history_manager, "input_hist_raw", [])
        return [_source(number, text) for number, text in enumerate(typed[: self._end]) if text.strip()]

    def failed(self) -> set[int]:
        """Return the numbers of the cells that raised. IPython keeps them from release 9 on."""
        return set(getattr(self._shell.history_manager, "exceptions", ()))

    def skip_to(self, number: int) -> None:
        """Give the next cell this number, as if the cells before it had been empty."""
        history = self._shell.history_manager
        for texts in (history.input_hist_raw, history.input_hist_parsed):
            texts += [""] * (number - len(texts))
        self._shell.execution_count = number

    def find(self, file: str) -> tuple[Source, int] | None:
        """Return the cell that code with this file name came from, and how many of its lines the code's numbers skip."""
        if file in ("<timed exec>", "<timed eval>") and (history := self.history()):
            above = _UP_TO_TIMED_CODE.match(history[-1].text)
            return (history[-1], above[0].count("\n")) if above else None
        number = self._number_in_name(file)
        if number is None:
            return None
        compiled = "".join(linecache.getlines(file))
        if self._was_compiled_from(number, compiled):
            return _source(number, self._shell.history_manager.input_hist_raw[number]), 0
        # The number is missing, or is not the code's own: `%%capture` runs the rest of its cell without storing it.
        body = _UP_TO_OUR_CALL.sub("", compiled).rstrip()
        for cell in reversed(self.history()):
            assert cell.cell is not None
            if self._was_compiled_from(cell.cell, compiled):
                return cell, 0
            text = cell.text.rstrip()
            if body and "%%" in text and text.endswith(body):
                return cell, text.count("\n") - compiled.rstrip().count("\n")
        return Source("<cell>", compiled), 0

    def _number_in_name(self, file: str) -> int | None:
        """Return the number that IPython has for a file name: 0 for a cell without one, and None for what is no cell."""
        compiler = self._shell.compile
        if hasattr(compiler, "format_code_name"):
            label = compiler.format_code_name(file)
            found = re.fullmatch(r"In\[(\d+)\]", label[1]) if label else None
            return int(found[1]) if found else None
        if file not in getattr(linecache, "_ipython_cache", ()):  # where IPython 7, as on Colab, keeps its cells
            return None
        found = re.match(r"<ipython-input-(\d+)-", file)
        return int(found[1]) if found else 0

    def _was_compiled_from(self, number: int, compiled: str) -> bool:
        translated = getattr(self._shell.history_manager, "input_hist_parsed", [])[: self._end]
        return 0 < number < len(translated) and translated[number].strip() == compiled.strip()


@cache
def _source(number: int, text: str) -> Source:
    """Return a cell as IPython reads it: without leading blank lines, and without a space before our magic.

    Each report holds all the cells before it, so they share one copy.
    """
    lines = _LEADING_BLANK_LINES.sub("", text).rstrip("\n").split("\n")
    if magic := find_magic(lines):
        lines[magic.position] = lines[magic.position].lstrip()
    return Source(f"In[{number}]", "\n".join(lines) + "\n", number)
