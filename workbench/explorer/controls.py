"""Makes an explorer's widgets and closes them together: closing a box leaves its children, layouts and links alive."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets as widgets


class Controls:
    def __init__(self) -> None:
        # Each widget that is not given a layout opens another connection for one of its own.
        self._natural = widgets.Layout(width="auto")
        self._made: list[Any] = [self._natural]
        self._undo: list[Callable[[], object]] = []
        """Takes the handlers off the buttons, through which closed widgets would keep their owners."""

    def add(self, kind: Any, **traits: Any) -> Any:
        widget = kind(**{"layout": self._natural} | traits)
        self._made += [widget, widget.layout, *([widget.style] if hasattr(widget, "style") else [])]
        return widget

    def button(self, text: str, action: Callable[[], object], **traits: Any) -> Any:
        button = self.add(widgets.Button, description=text, **traits)

        def on_click(_: object) -> None:
            action()

        button.on_click(on_click)
        self._undo.append(partial(button.on_click, on_click, remove=True))
        return button

    def row(self, children: list[Any]) -> Any:
        return self.add(
            widgets.HBox, children=children, layout=widgets.Layout(flex_flow="row wrap", align_items="center")
        )

    def link(self, source: tuple[Any, str], target: tuple[Any, str]) -> None:
        self._made.append(widgets.jslink(source, target))

    def close(self) -> None:
        for widget in reversed(self._made):
            widget.close()
            widget.unobserve_all()
        while self._undo:
            self._undo.pop()()
