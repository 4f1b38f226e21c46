"""The cells of a running IPython shell, as sources. The shell is only ever handed in: IPython need not be installed."""

import linecache
import re
import sys
from typing import Any

from workbench.trace.records import Source


def running_shell() -> Any:
    return ipython.get_ipython() if (ipython := sys.modules.get("IPython")) else None


def _source(number: int, text: str) -> Source:
    """IPython drops leading blank lines before it numbers the rest."""
    return Source(f"In[{number}]", re.sub(r"\A(\s*\n)+", "", text).rstrip("\n") + "\n", number)


class Cells:
    def __init__(self, shell: Any) -> None:
        self._shell = shell

    def history(self) -> list[Source]:
        """Every cell that has run, as it was typed, oldest first."""
        typed = getattr(self._shell.history_manager, "input_hist_raw", [])
        return [_source(number, text) for number, text in enumerate(typed) if text.strip()]

    def failed(self) -> set[int]:
        return set(getattr(self._shell.history_manager, "exceptions", ()))

    def find(self, file: str) -> tuple[Source, int] | None:
        """The cell that code with this file name came from, and how many of its lines that code's numbering skips."""
        if file in ("<timed exec>", "<timed eval>") and (history := self.history()):
            above = re.match(r"(?s:.*?)^%%time.*\n(\s*\n)*", history[-1].text, re.MULTILINE)
            return (history[-1], above[0].count("\n")) if above else None
        label = self._shell.compile.format_code_name(file)
        found = label and re.fullmatch(r"In\[(\d+)\]", label[1])
        if not found:
            return None
        number, compiled = int(found[1]), "".join(linecache.getlines(file))
        history = self._shell.history_manager
        if history and [text.strip() for text in history.input_hist_parsed[number : number + 1]] == [compiled.strip()]:
            return _source(number, history.input_hist_raw[number]), 0
        # It was run without being stored, as `%%capture` runs the rest of its cell, and its number is not its own.
        for outer in self.history()[-1:]:
            body = re.sub(r"\Aget_ipython\(\)\.gradcheck.*", "", compiled).rstrip()
            if body and outer.text.rstrip().endswith(body):
                return outer, outer.text.rstrip().count("\n") - body.count("\n")
        return Source("<cell>", compiled), 0
