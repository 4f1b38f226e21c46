"""The first repair takes in those repairs of other findings that can be made along with it."""

from workbench.findings.combining import Found, Suggestion, covering_the_others
from workbench.findings.finding import Finding
from workbench.findings.repair import Repair
from workbench.source.code import Code, Position
from workbench.source.edits import Replacement
from workbench.trace.records import Source

SOURCE = Source("train.py", "if a:\n    b = 1\n    c = 2\nd = 3\n")


def joined(*changes):
    """Return the effect and the text of the joined repair. Each change gives one line a new text."""
    code = Code(0, SOURCE)
    replacements = [Replacement(code, Position(line, 0), Position(line + 1, 0), text) for line, text in changes]
    candidates = [[Suggestion(None, Repair("", "", [replacement]))] for replacement in replacements]
    found = [Found("stale", Finding(time=1)) for _ in changes]
    ((_, repair),) = covering_the_others(found, candidates)
    return repair.effect, repair.edited([SOURCE])[SOURCE]


def test_a_repair_that_overlaps_an_earlier_one_is_left_out_unless_it_is_the_same():
    effect, text = joined((4, "d = 4\n"), (4, "d = 5\n"), (2, ""), (4, "d = 4\n"))
    assert (effect, text) == ("The edit also covers 2 other findings.", "if a:\n    c = 2\nd = 4\n")


def test_a_repair_that_would_empty_a_block_is_left_out():
    effect, text = joined((2, ""), (3, ""), (4, "d = 4\n"))
    assert (effect, text) == ("The edit also covers 1 other finding.", "if a:\n    c = 2\nd = 4\n")
