"""What a trial showed."""

from dataclasses import dataclass, field
from enum import StrEnum

_ORDINALS = ("first", "second", "third")


class Verdict(StrEnum):
    REPAIRED = "repaired"
    NOT_REPAIRED = "not_repaired"
    INCONCLUSIVE = "inconclusive"
    TIMED_OUT = "timed_out"
    INTERRUPTED = "interrupted"

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class Trial:
    """What trying a repair showed. docs/api.md describes the fields."""

    verdict: Verdict
    error: str | None = None
    findings: tuple[str, ...] = ()
    without_gradient: tuple[str, ...] = ()
    gradient_difference: float | None = None
    relative_error: float | None = None
    cosine: float | None = None
    repair: int = 0
    others: tuple["Trial", ...] = ()
    _title: str = field(default="", compare=False)
    _sentences: tuple[str, ...] = field(default=(), compare=False)
    _may_need_other_cells: bool = field(default=False, compare=False)

    @property
    def holding_repair(self) -> int | None:
        """The number of the repair that passed, among this one and the others that were tried."""
        return next((trial.repair for trial in (self, *self.others) if trial.verdict == Verdict.REPAIRED), None)

    def __str__(self) -> str:
        if not self.others:
            return "\n".join(self._sentences)
        blocks = [self._answer()]
        for trial in (self, *self.others):
            blocks.append("\n  ".join([f"{_the_repair(trial.repair).capitalize()}: {trial._title}", *trial._sentences]))
        return "\n\n".join(blocks)

    def __repr__(self) -> str:
        return str(self)

    def _answer(self) -> str:
        holding = self.holding_repair
        if holding is not None:
            return f"Take {_the_repair(holding)}. It passed its trial, and {_the_repair(self.repair)} did not."
        return "None of the repairs that were tried has passed its trial."


def _the_repair(number: int) -> str:
    return f"the {_ORDINALS[number]} repair" if number < len(_ORDINALS) else f"repair {number + 1}"
