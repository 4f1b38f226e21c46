"""What each repair is, and what it does to learning."""

import difflib
from collections.abc import Sequence

from workbench.diagnose.fault import Fault
from workbench.render.card import Hunk, Offer, quoted
from workbench.render.wording.phrases import Phrases, count, named
from workbench.repair.edits import Action, Edit, Repair

_SAME = "Gradients are unchanged: they are those of the forward pass as you wrote it."

_OFFERS: dict[Action, tuple[str, str]] = {
    "out_of_place": ("Make a new tensor instead of changing {it}.", _SAME),
    "own_copy": (
        "Make a new tensor instead of changing {it}.",
        "This function computes what it did before, but its caller's tensor now keeps its values.",
    ),
    "clone": ("Give backward a copy of {it}.", _SAME),
    "keep_copies": (
        "Have this statement save copies of its tensors.",
        _SAME + " The copies cost memory until backward.",
    ),
    "copy_array": ("Copy {it} rather than share its memory with NumPy.", _SAME),
    "save_for_backward": ("Save a copy with save_for_backward, which PyTorch checks.", _SAME),
    "detach_state": (
        "Detach {it} at the end of each iteration.",
        "Its value carries on, and gradients stop at the iteration's start (truncated backpropagation through time).",
    ),
    "restart_state": (
        "Start {it} from zero in each iteration.",
        "Nothing is remembered from one iteration to the next.",
    ),
    "detach_stored": ("Store the value without its graph.", "Stored values become constants."),
    "detach_constant": ("Treat {it} as a constant.", "It keeps its first value."),
    "detach_shared": (
        "Detach {it} where the other model reads it.",
        "That model's loss no longer sends gradients to what made the tensor.",
    ),
    "detach_logged": (
        "Keep the value without its graph.",
        "Training is not affected, unless you meant to call backward on it.",
    ),
    "reset": ("Start {it} afresh for each backward.", "Each backward then sees only its own iteration's losses."),
    "recompute": (
        "Compute {it} again from the current weights.",
        "Gradients are those of the current weights, for one more forward pass.",
    ),
    "no_cache": ("Compute {it} each time instead of keeping it.", "Gradients are those of the current weights."),
    "move_forward": ("Compute {it} after the step.", "Gradients are those of the updated weights."),
    "move_write": (
        "Move the write so that it no longer comes between forward and backward.",
        "Backward uses the weights that the forward pass used.",
    ),
    "move_checked_write": (
        "Move the write, and use no_grad in place of .data.",
        "The same gradients, and PyTorch will raise if the order ever goes wrong again.",
    ),
    "retain": (
        "Have the first backward keep the graph.",
        "Each backward gives the gradient of its own loss; no weight changes in between.",
    ),
    "create_graph": (
        "Make the derivative part of the graph.",
        "A loss that uses the derivative then trains the model through it too.",
    ),
    "no_grad": (
        "Write to {it} under no_grad.",
        "The write is not differentiated, as an update or an initialisation should not be.",
    ),
    "no_grad_loop": (
        "Run the loop under no_grad.",
        "No graph is built, so nothing in the loop can be trained on later.",
    ),
    "plain_buffer": (
        "Create {it} without requires_grad.",
        "Gradients flow through the values that are written into it.",
    ),
    "clone_view": (
        "Write to a copy of {it}.",
        "Gradients flow through the copy; the tensor that it came from keeps its values.",
    ),
    "no_broadcast": (
        "Stop broadcasting the buffers before each forward pass.",
        "Each rank then keeps buffers of its own, such as running statistics; gradients are averaged as before.",
    ),
    "guard": (
        "Keep {it} away from the edge.",
        "Values at the edge get no gradient; all others get the same as before.",
    ),
}

_CHOICES: dict[tuple[Action, Action], str] = {
    (
        "detach_state",
        "restart_state",
    ): "Take the first if each batch continues the one before, the second if batches are unrelated.",
    (
        "detach_constant",
        "recompute",
    ): "Take the first if it is a fixed target or weighting, the second if it should be trained.",
    (
        "recompute",
        "detach_constant",
    ): "Take the first if it should be trained, the second if it is a fixed target or input.",
    ("reset", "detach_stored"): "Take the first if old entries are done with, the second if they are replayed as data.",
    ("own_copy", "clone"): "Take the first unless the caller relies on seeing the change.",
    (
        "create_graph",
        "retain",
    ): "Take the first if the derivative is part of a loss, the second if it is only measured.",
}

_IN_WORDS = {
    "state": "detach the state between iterations",
    "stored": "detach the value where it is stored",
    "collected": "empty the collection after each backward",
    "total": "reset the total after each backward",
    "reused": "compute the value inside the loop, or detach it if it is a constant",
    "early": "compute the value after the step",
    "deferred": "call backward on each loss in its own turn",
    "step": "change the weights after the backward, or run the forward pass again after the change",
    "forward": "use the operation's out-of-place form, or clone the tensor before writing to it",
    "buffer": "clone the tensor where it is used, or make a new one each time",
    "backward": "compute a new tensor in backward rather than changing the saved one",
    "shared": "add the losses and call backward once, or run the forward pass again for the second",
    "broadcast": "turn the broadcast of buffers off, or join the two forward passes into one",
    "leak": "keep .detach() or .item() of the value, or run the loop under no_grad",
    "nan": "keep that operation's input inside its domain, before the operation and not after it",
    "refused": "write under no_grad if it is an update, or to a clone if it is part of the forward pass",
}


def advice(fault: Fault, repairs: Sequence[Repair]) -> str:
    if repairs:
        return _CHOICES.get(tuple(repair.action for repair in repairs[:2]), "")  # type: ignore[arg-type]
    if fault.non_finite and not fault.non_finite.forward_was_finite:
        return "No safe edit is known. Mask or replace the values that are not finite before they enter the loss, not after."
    words = _IN_WORDS.get(fault.cause) or _IN_WORDS.get(fault.kind)
    return (
        f"No safe edit is known. The usual repair is to {words}."
        if words and (fault.kind != "nan" or fault.saved)
        else ""
    )


def offer(phrases: Phrases, fault: Fault, repair: Repair) -> Offer:
    title, effect = _OFFERS[repair.action]
    sentences = [effect.replace("are unchanged: they are", "become") if fault.kind == "silent" else effect]
    if repair.loses:
        sentences.append(f"This backward then gives no gradient at all to {named(repair.loses, 2)}.")
    elif repair.weakens and repair.action in ("detach_stored", "detach_constant"):
        modules = _modules(repair.weakens)
        sentences.append(f"{named(modules, 2)} no longer learn{'s' * (len(modules) == 1)} from the detached values.")
    if repair.drops_retain_graph:
        sentences.append("retain_graph=True is no longer needed.")
    if repair.also_repairs:
        sentences.append(f"The edit also covers {count(repair.also_repairs, 'other finding')}.")
    subject = quoted(repair.subject) if repair.subject else "the saved tensor"
    return Offer(title.format(it=subject), " ".join(sentences), [_hunk(phrases, edit) for edit in repair.edits()])


def _modules(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))


def _hunk(phrases: Phrases, edit: Edit) -> Hunk:
    old = [phrases.trace.code(edit.source, edit.line + i) for i in range(edit.remove)]
    new = edit.insert.split("\n")[:-1]
    lines = [] if old else [(" ", phrases.trace.code(edit.source, edit.line - 1))]
    for _, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if old[old_start:old_end] == new[new_start:new_end]:
            lines += [(" ", line) for line in old[old_start:old_end]]
        else:
            lines += [("-", line) for line in old[old_start:old_end]] + [("+", line) for line in new[new_start:new_end]]
    lines = [(sign, line) for sign, line in lines if sign != " " or line.strip()]
    margin = min((len(line) - len(line.lstrip()) for _, line in lines if line.strip()), default=0)
    return Hunk(phrases.line(edit.source, edit.line), [(sign, line[margin:]) for sign, line in lines])
