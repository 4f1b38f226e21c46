"""Names the levels that can be opened. An address stays the same while a run goes on."""

from enum import StrEnum

from workbench.analysis.modules import ModelPart
from workbench.explorer.graph.grid import Line
from workbench.findings.words import printable


class LevelKind(StrEnum):
    LINE = "line"
    MODULE = "module"
    REPEATS = "repeats"
    FINDING = "finding"


def of_row(line: Line) -> str:
    """Return the start of a cell's address. The start of the cell's column completes it."""
    source, number = line
    return f"{LevelKind.LINE}/{source}/{number}/"


def of_module(module: ModelPart) -> str:
    return f"{LevelKind.MODULE}/{printable(module.name)}"


def of_finding(finding: int) -> str:
    """Return an address that leads to a finding's level, without the work of finding that."""
    return f"{LevelKind.FINDING}/{finding}"


def of_repeats(module: ModelPart, first_node: int) -> str:
    """Return the address at which some repeats within a module are shown one by one."""
    return f"{LevelKind.REPEATS}/{first_node}/{printable(module.name)}"
