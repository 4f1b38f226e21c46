"""Lays out the still picture: the explorer's opening view, for a notebook that has no kernel."""

import math
from typing import NamedTuple

from workbench.explorer.scene import Json
from workbench.findings.words import shortened

_LEFT = 390
_HEADER = 44
_ROW = 24
_MIN_COLUMN = 44
_MIN_WIDTH = 820
_PANEL = 84
_PLOT = 56
_TILE = 20
_WIDEST_CODE = 42
_MAX_LINKS = 1_500
_CHARACTER = 6.7
_DASHES = {"solid": "none", "dash": "6 4", "dot": "2 3"}


class PicturePoint(NamedTuple):
    x: int
    y: int


class _Picture:
    def __init__(self, scene: Json) -> None:
        self._scene = scene
        self._finding = scene["findings"][0] if scene["findings"] else None
        labels = [column["label"] for column in scene["columns"]]
        self._step = max(_MIN_COLUMN, min(90, 480 // len(labels)), 7 * max(map(len, labels)) + 8)
        self._right = _LEFT + self._step * len(labels)
        self._width = max(self._right + 20, _MIN_WIDTH)

    def layout(self) -> Json:
        scene = self._scene
        marks = [
            (self._point(int(number)), cell["states"][-1][1])
            for number, cell in scene["cells"].items()
            if cell["states"]
        ]
        states = {state for _, state in marks}
        legend_y = _HEADER + _ROW * len(scene["rows"]) + 8
        panels = [self._panel(panel, legend_y + 28 + _PANEL * index) for index, panel in enumerate(scene["panels"])]
        map_y = legend_y + 34 + _PANEL * len(panels)
        tiles = self._tiles(map_y + 8)
        return {
            "width": self._width,
            "height": max([map_y - 14, *(tile["y"] + _TILE + 4 for tile in tiles)]),
            "left": _LEFT,
            "right": self._right,
            "heading": "iteration" if any(column["range"] for column in scene["columns"]) else "",
            "headers": [(self._point(index).x, column["label"]) for index, column in enumerate(scene["columns"])],
            "rows": self._rows(),
            "links": self._links(),
            "carry": self._carry(),
            "marks": marks,
            "legend": [(state, text) for state, text in reversed(scene["legend"]) if state in states],
            "legend_y": legend_y,
            "panels": panels,
            "tiles": tiles,
            "map_caption": (map_y, scene["model"]["caption"]) if tiles else None,
        }

    def _point(self, cell: int) -> PicturePoint:
        row, column = divmod(cell, len(self._scene["columns"]))
        return PicturePoint(_LEFT + self._step // 2 + self._step * column, _HEADER + _ROW * row)

    def _rows(self) -> list[tuple[int, int | None, str, str]]:
        badges = dict(reversed(self._finding["badges"])) if self._finding else {}
        return [
            (_HEADER + _ROW * index, badges.get(index), row["place"][-12:], shortened(row["code"], _WIDEST_CODE))
            for index, row in enumerate(self._scene["rows"])
        ]

    def _links(self) -> list[tuple[bool, PicturePoint, PicturePoint]]:
        """Return the links with whether each is on the finding's path. Those come last, so that they are on top."""
        path = set(self._finding["path"]) if self._finding else set()
        carry = self._finding["carry"] if self._finding else None
        drawn_thick = (carry["source"], carry["target"]) if carry else None
        links = [
            (source in path and target in path, self._point(source), self._point(target))
            for source, target in self._scene["links"]
            if (source, target) != drawn_thick
        ]
        return sorted(links)[-_MAX_LINKS:]

    def _carry(self) -> tuple[PicturePoint, PicturePoint, str] | None:
        if not self._finding or not self._finding["carry"]:
            return None
        carry = self._finding["carry"]
        return self._point(carry["source"]), self._point(carry["target"]), shortened(carry["name"], _WIDEST_CODE)

    def _panel(self, panel: Json, top: int) -> Json:
        """Return a panel's first subject, with the value at the end of each stop."""
        subject = panel["subjects"][0]
        curves = [self._curve(series, panel["is_logarithmic"]) for series in subject["series"]]
        numbers = [number for curve in curves for _, number in curve]
        low, high = min(numbers, default=0), max(numbers, default=0)
        scale = math.log if panel["is_logarithmic"] else float

        def y_of(number: float) -> int:
            return top + _PLOT - round(_PLOT * (scale(number) - scale(low)) / (scale(high) - scale(low) or 1))

        lines = []
        for series, curve in zip(subject["series"], curves, strict=True):
            if curve:
                joint = "H{} V{}" if panel["counts"] else "L{} {}"
                points = [(x, y_of(number)) for x, number in curve]
                path = "M{} {}".format(*points[0]) + "".join(joint.format(*point) for point in points)
                text = f"{series['name']} {_number(curve[-1][1])}"
                lines.append({"path": path, "colour": series["colour"], "dash": _DASHES[series["dash"]], "text": text})
        return {
            "top": top,
            "title": shortened(f"{panel['title']} {subject['name']}", 50),
            "lines": lines,
            "ticks": [(y_of(number), _number(number)) for number in {low, high} if numbers],
        }

    def _curve(self, series: Json, is_logarithmic: bool) -> list[tuple[int, float]]:
        scene = self._scene
        values = scene["values"][series["values"]]
        curve = []
        for stop in scene["stops"]:
            number = values[stop["last_moment"]]
            if number is not None and (number > 0 or not is_logarithmic):
                first, last = scene["columns"][stop["column"]]["range"] or (stop["number"], stop["number"])
                within = (stop["number"] - first + 0.5) / (last - first + 1)
                curve.append((_LEFT + round(self._step * (stop["column"] + within)), number))
        return curve

    def _tiles(self, top: int) -> list[Json]:
        """Return the map of saved memory, for a model that the lines do not show."""
        model = self._scene["model"]
        if not model or not model["comes_first"]:
            return []
        room = self._width - 28
        tiles = []
        for tile in model["tiles"]:
            width = tile["width"] * room - 1
            labels = (f"{tile['label']}: {tile['size']}", tile["label"], "")
            tiles.append(
                {
                    "x": round(14 + tile["left"] * room, 1),
                    "y": top + _TILE * tile["depth"],
                    "width": round(width, 1),
                    "label": next(label for label in labels if not label or _CHARACTER * len(label) + 6 <= width),
                    "state": tile["states"][-1][1],
                }
            )
        return tiles


def _number(number: float) -> str:
    return str(number) if isinstance(number, int) else f"{number:.3g}"


def layout(scene: Json) -> Json:
    """Return what the template of the picture needs."""
    return _Picture(scene).layout()
