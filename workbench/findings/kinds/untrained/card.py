"""The card of parameters that get gradients and are never updated."""

from typing import NamedTuple

from workbench.findings.card import Card, Highlight
from workbench.findings.context import Context
from workbench.findings.kinds.untrained.finding import Reason, Untrained
from workbench.findings.kinds.untrained.setup import replacement
from workbench.findings.shared.learning.parts import as_one_part
from workbench.findings.words import capitalized, named, quoted_or


class _Words(NamedTuple):
    """In these, {part} stands for the parameters and {optimizer} for their optimizer."""

    headline: str
    label: str
    remark: str
    cause: str
    usual_repair: str


_ONLY_REGISTERED = (
    "An optimizer updates only what it was given, and parameters() lists only what a module has registered."
)
_KEEPS_ITS_LIST = "An optimizer keeps the very tensors that it was given when it was built, and updates only those."
_ONLY_STEP = "Backward only computes gradients. The weights change when the optimizer's step() is called."
_WORDS = {
    Reason.CLEARED: _Words(
        "The gradients are cleared before {optimizer} can use them, so {part} never learns.",
        "cleared",
        "the gradients are thrown away",
        "A step follows the gradients as they are at that moment. Here they were gone by then.",
        "Keep the order zero_grad(), backward(), step().",
    ),
    Reason.NOT_CALLED: _Words(
        "The step of {optimizer} lacks its parentheses, so {part} never learns.",
        "skipped",
        "this names the method without calling it",
        _ONLY_STEP,
        "Write step().",
    ),
    Reason.NO_STEP: _Words(
        "The loop never calls the step() of {optimizer}, so {part} never learns.",
        "",
        "",
        _ONLY_STEP,
        "Call the optimizer's step() after the backward.",
    ),
    Reason.CONTAINER: _Words(
        "{part} is kept in a plain Python container, where {optimizer} does not find it, so it never learns.",
        "hidden",
        "the module does not register what is in here",
        f"{_ONLY_REGISTERED} It does not look into a list, a tuple or a dict.",
        "Use nn.ModuleList or nn.ModuleDict for layers, and nn.ParameterList for parameters.",
    ),
    Reason.PLAIN_TENSOR: _Words(
        "{part} is a plain tensor and not an nn.Parameter, so it never learns.",
        "hidden",
        "the module does not register this",
        f"{_ONLY_REGISTERED} It registers an nn.Parameter, and requires_grad=True does not make one.",
        "Wrap the tensor in nn.Parameter.",
    ),
    Reason.CAST: _Words(
        "{part} is computed from an nn.Parameter and is not one itself, so it never learns.",
        "hidden",
        "the result is a plain tensor",
        f"{_ONLY_REGISTERED} Converting or moving a Parameter gives a plain tensor, which it does not register.",
        "Convert the tensor first, and wrap it in nn.Parameter last.",
    ),
    Reason.EMPTY_GROUP: _Words(
        "{optimizer} was given an empty group in place of {part}, which therefore never learns.",
        "kept",
        "this can be gone through only once",
        "parameters() returns a generator. Once something has gone through it, it is empty.",
        "Keep list(parameters()) instead.",
    ),
    Reason.TOO_EARLY: _Words(
        "{part} {never_learns}, because {optimizer} was built without its present parameters.",
        "set up",
        "",
        f"{_KEEPS_ITS_LIST} It knows nothing of a layer that is replaced, added or thawed later.",
        "Build the optimizer after the last change to the model.",
    ),
    Reason.NOT_HELD: _Words(
        "{part} gets gradients and never moved, because no optimizer holds it. Did you mean to freeze it?",
        "set up",
        "",
        _KEEPS_ITS_LIST,
        "Give it to the optimizer. To freeze it, requires_grad_(False) also saves the work.",
    ),
    Reason.REBUILT: _Words(
        "{part} is built anew in every forward pass, so it never learns.",
        "built",
        "this makes a new layer with random weights",
        f"{_KEEPS_ITS_LIST} A layer that is built in forward is not among them, and is thrown away after one use.",
        "Build the layer once, in __init__.",
    ),
    Reason.RESTARTED: _Words(
        "{part} is built anew in every round of this loop, and forgets what it has learned. Did you mean that?",
        "built",
        "this makes a new model with random weights",
        "What a model has learned is in its weights. Each round trains new ones from the start.",
        "Build the model and its optimizer once, above the loop.",
    ),
    Reason.OTHER_MODEL: _Words(
        "{optimizer} holds the parameters of another model, so {part} {never_learns}.",
        "set up",
        "its steps never found a gradient",
        f"{_KEEPS_ITS_LIST} A model that is built again, or copied, has new ones.",
        "Build the optimizer from the model that the loop runs. If an earlier cell builds it, run that cell again.",
    ),
}


def describe(context: Context, finding: Untrained) -> Card:
    phrases, words = context.phrases, _WORDS[finding.reason]
    part = as_one_part(context, finding.affected) if finding.affected else named(finding.names) or "the model"
    is_a_trainers_own = "._" in finding.optimizer.name
    unnamed = "the update" if finding.cleared else "the optimizer"
    optimizer = quoted_or("" if is_a_trainers_own else finding.optimizer.name, unnamed)
    rows = [phrases.row("reached", finding.backward, f"gradients arrive at {part}")] if finding.affected else []
    if finding.statement:
        is_in_loop = finding.reason in (Reason.CLEARED, Reason.NOT_CALLED)
        rows.insert(1 if is_in_loop else 0, finding.statement.row(context, words.label, words.remark))
    if finding.cleared:
        rows.append(phrases.row(words.label, finding.cleared, words.remark))
    changed = replacement(context, set(finding.affected), finding.statement)
    if changed and finding.reason is Reason.TOO_EARLY:
        rows.insert(-1, changed.row(context, "changed", "the model gets new parameters"))
    if finding.step:
        rows.append(phrases.row("step", finding.step, f"no step changes {part}"))
    caption = "Gradients arrive at these weights, and no step ever changes them."
    has_learned = not set(finding.names).isdisjoint(context.run.weight_names(context.run.training.updated))
    never_learns = "stops learning" if finding.began_late and has_learned else "never learns"
    headline = capitalized(words.headline.format(part=part, optimizer=optimizer, never_learns=never_learns))
    if finding.is_question and finding.reason is Reason.CLEARED:
        headline += " Did you mean to freeze it?"
    return Card(
        headline=headline,
        rows=rows,
        cause=words.cause,
        details=[f"never updated: {named(finding.names)}"] if finding.affected else [],
        usual_repair=words.usual_repair,
        highlight=Highlight(caption, _first_users(context, finding), [finding.step] if finding.step else []),
    )


def _first_users(context: Context, finding: Untrained) -> list[int]:
    """Return the first operation to use each of the weights."""
    users = [context.run.edges.consumers(~weight) for weight in finding.affected]
    return sorted({min(nodes) for nodes in users if len(nodes)})
