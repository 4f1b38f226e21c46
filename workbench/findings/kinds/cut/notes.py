"""The remarks on weights that never got a gradient, where that may be meant."""

from collections.abc import Iterator, Sequence

from workbench.findings.context import Context
from workbench.findings.finding import Finding
from workbench.findings.kinds.cut.card import culprit
from workbench.findings.kinds.cut.find import cut_off_weights
from workbench.findings.words import named, quoted


def notes(context: Context, findings: Sequence[Finding]) -> Iterator[str]:
    told = {weight for finding in findings for weight in finding.affected}
    missing = context.run.training.without_gradient - told
    for stop in cut_off_weights(context):
        if names := context.run.weight_names(sorted(missing.intersection(stop.affected))):
            at = stop.breaks[0]
            place = f"{context.phrases.line(*at.line)}, {quoted(context.phrases.code(*at.line))}"
            yield f"{_never_got_one(names)}: cut off by {culprit(at)} at {place}. That is right if it is meant to be frozen."
        missing.difference_update(stop.affected)
    if names := context.run.weight_names(sorted(missing)):
        yield f"{_never_got_one(names)}."


def _never_got_one(names: list[str]) -> str:
    return f"{named(names, 2)} {'is' if len(names) == 1 else 'are'} in an optimizer but never got a gradient"
