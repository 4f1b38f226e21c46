"""Reads the labelled programs in tests/cases, whose README gives the format."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from workbench.findings.kinds import KINDS

FOLDER = Path(__file__).parent.parent / "cases"
_MARKS = re.compile(r"\s+#(\s*@\w+)+\s*$")


@dataclass(frozen=True)
class Case:
    name: str
    kind: str
    tensors: list[str]
    cells: list[str]
    """As typed into a notebook, with `%%gradcheck` on those that are checked."""
    marks: dict[str, set[tuple[int, int]]]
    """The cells and lines that carry each mark."""


@functools.cache
def read_case(name):
    header, *parts = re.split(r"^# %%( check)?\n", (FOLDER / f"{name}.py").read_text(), flags=re.MULTILINE)
    fields = dict(re.findall(r"^# (\w+): (.*)$", header, flags=re.MULTILINE))
    magic = "%%gradcheck --nan\n" if fields.get("expect") == "nan" else "%%gradcheck\n"
    cells = [magic * bool(checked) + text.rstrip("\n") for checked, text in zip(parts[::2], parts[1::2], strict=True)]
    marks = {"save": set(), "write": set(), "carry": set(), "origin": set()}
    for number, cell in enumerate(cells, 1):
        for line, text in enumerate(cell.split("\n"), 1):
            for mark in re.findall(r"@(save|write|carry|origin)", text):
                marks[mark].add((number, line))
    cells = ["\n".join(_MARKS.sub("", line) for line in cell.split("\n")) for cell in cells]
    tensors = [tensor.strip() for tensor in fields.get("tensor", "").split(",") if tensor]
    return Case(name, fields.get("expect", "clean"), tensors, cells, marks)


def case_names(*kinds):
    names = sorted(path.stem for path in FOLDER.glob("*.py"))
    return [name for name in names if read_case(name).kind in kinds]


STARTING = ["lstm_hidden_on_module", "rollout_encoder_buffer", "rainfall_runoff_unit_hydrograph"]
FAULTY = tuple(KINDS)
