"""Makes an explorer's widgets and closes them together: closing a box leaves its children, layouts and links alive."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets


class Controls:
    def __init__(self) -> None:
        # Each widget that is not given a layout opens another connection for one of its own.
        self._natural = widgets.Layout(width="auto")
        self._made: list[Any] = [self._natural]

    def add(self, kind: Any, **traits: Any) -> Any:
        widget = kind(**{"layout": self._natural} | traits)
        self._made += [widget, widget.layout, *([widget.style] if hasattr(widget, "style") else [])]
        return widget

    def button(self, text: str, action: Callable[[], object], **traits: Any) -> Any:
        button = self.add(widgets.Button, description=text, **traits)
        button.on_click(lambda _: action())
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
