"""`loss`: the loss does not compute what it seems to."""

from collections.abc import Iterator

from workbench.findings.card import Card
from workbench.findings.context import Context
from workbench.findings.kind import Kind, Severity
from workbench.findings.kinds.loss.repairs import operators
from workbench.findings.shared.symptoms import Noticed, SymptomWords, noticed, symptom_card

_NONE = ("", "")
_WORDS = {
    "broadcast": SymptomWords(
        "Each prediction is compared with every target of the batch. Did you mean that?",
        ("compared", "broadcasting makes this {compared}"),
        ("predicted", "its shape is {shape}"),
        "Where one side has an extra axis of length 1, the two are not matched row by row: they are stretched into all "
        "pairs. The best that the model can then do is to predict the mean.",
        "Give both the same shape, for example with squeeze(-1) on the prediction.",
    ),
    "broadcast_operand": SymptomWords(
        "Each sample's value is combined with the other operand of every sample of the batch. Did you mean that?",
        ("combined", "broadcasting makes this {compared}"),
        ("computed", "its shape is {shape}"),
        "A column and a flat vector are not matched row by row: they are stretched into a square of all pairs. "
        "In the mean of that, weights, masks, biases or rewards no longer belong to their own samples.",
        "Give both the same shape, for example with flatten().",
    ),
    "softmax_twice": SymptomWords(
        "A softmax is applied to what is a softmax already. Did you mean that?",
        ("again", "this takes scores, and applies a softmax of its own"),
        ("softmax", "this makes probabilities"),
        "Probabilities all lie between 0 and 1, so a second softmax makes them nearly equal. The loss cannot get near "
        "zero, and the gradients are weak.",
        "Give the loss the scores from before the softmax.",
    ),
    "sigmoid_twice": SymptomWords(
        "A sigmoid is applied to what is a sigmoid already. Did you mean that?",
        ("again", "this takes scores, and applies a sigmoid of its own"),
        ("sigmoid", "this makes probabilities"),
        "The second sigmoid only ever gives 0.5 to 0.73, so the model cannot say no.",
        "Give the loss the scores from before the sigmoid.",
    ),
    "softmax_over_batch": SymptomWords(
        "The softmax runs down the batch, and not within each sample. Did you mean that?",
        ("softmax", "over the samples of {shape}"),
        _NONE,
        "The results then add up to 1 over the samples, so a sample's answer depends on the others.",
        "Use the axis that has the alternatives of one sample.",
    ),
    "softmax_over_one": SymptomWords(
        "The softmax runs over a single number, so its result never changes and no gradient passes it.",
        ("softmax", "over an axis of length 1, in {shape}"),
        _NONE,
        "A softmax shares out a total of 1 among the numbers on its axis. A single number always gets all of it.",
        "Choose the axis that has the alternatives, or use a sigmoid for a single score.",
    ),
}


def find(context: Context) -> Iterator[Noticed]:
    for finding in noticed(context, _WORDS):
        finding.is_question = finding.symptom.what != "softmax_over_one"
        if not finding.is_question:
            finding.affected = context.run.edges.weights_below([finding.symptom.at.time])
        yield finding


def describe(context: Context, finding: Noticed) -> Card:
    shape, compared = str(list(finding.symptom.shape)), str(list(finding.symptom.broadcast_shape))
    return symptom_card(context, finding.symptom, _WORDS[finding.symptom.what], shape=shape, compared=compared)


KIND = Kind(Severity.NO_LEARNING, find, describe, operators)
