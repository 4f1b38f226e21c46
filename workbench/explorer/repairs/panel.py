"""The place below the repair buttons, which tells what has happened and asks before anything does."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
from markupsafe import Markup

from workbench.explorer.controls import Controls
from workbench.findings.words import printable

_FRAME = Markup('<div class="awb awb-trial tex2jax_ignore mathjax_ignore" role="status">{}</div>')
_TEXT = Markup('<div style="white-space:pre-wrap; overflow-wrap:anywhere; margin:6px 0">{}</div>')
_DIFF = Markup('<pre style="margin-bottom:6px">{}</pre>')
_DIFF_LINE = Markup('<span class="awb-line {}">{}</span>')
_DIFF_CLASSES = {"+": "awb-added", "-": "awb-removed", "@": "awb-muted"}


def as_text(text: str) -> Markup:
    return _TEXT.format(printable(text))


def as_diff(lines: list[str]) -> Markup:
    spans = [_DIFF_LINE.format(_DIFF_CLASSES.get(line[:1], ""), printable(line)) for line in lines]
    return _DIFF.format(Markup().join(spans))


class RepairPanel:
    """The button that confirms is not the one that asked, and stands below the question: a double click cannot reach it."""

    def __init__(self, controls: Controls) -> None:
        self._on_confirm: Callable[[], None] | None = None
        self._on_stop: Callable[[], None] | None = None
        self._content = controls.add(widgets.HTML)
        self._confirm = controls.button("", self._confirmed, button_style="warning")
        self._cancel = controls.button("Cancel", self._cancelled)
        self._buttons = controls.row([])
        self.rows: list[Any] = [self._content, self._buttons]

    @property
    def is_busy(self) -> bool:
        return self._on_stop is not None

    def say(self, text: str) -> None:
        """Show a text in place of any question or work."""
        self._on_confirm = None
        self._buttons.children = []
        self._show(as_text(text) if text else Markup())
        self._on_stop = None

    def ask(self, question: Markup, answer: str, on_confirm: Callable[[], None]) -> None:
        """Show a question, with a button that has this answer on it and can be pressed once."""
        self._on_confirm = on_confirm
        self._show(question)
        self._confirm.description = answer
        self._confirm.disabled = False
        self._cancel.description = "Cancel"
        self._buttons.children = [self._confirm, self._cancel]
        self._on_stop = None

    def begin_work(self, on_stop: Callable[[], None]) -> None:
        """Offer to stop, until the next `say` or `ask`. The buttons stay put, or a double click might land on "Stop"."""
        self._on_stop = on_stop
        self._confirm.disabled = True
        self._cancel.description = "Stop"

    def show_progress(self, text: str) -> None:
        self._show(as_text(text))

    def _show(self, content: Markup) -> None:
        self._content.value = str(_FRAME.format(content)) if content else ""

    def _confirmed(self) -> None:
        action = self._on_confirm
        self._on_confirm = None
        if action is not None:
            action()

    def _cancelled(self) -> None:
        if self._on_stop is None:
            self.say("")
        else:
            self._on_stop()
