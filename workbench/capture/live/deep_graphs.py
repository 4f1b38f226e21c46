"""Keeps the freeing of a deep graph from overflowing the C stack.

PyTorch frees a graph in a loop. But from 2.13 at the latest, a node that Python has ever looked at keeps its Python object,
and such nodes are freed recursively: some tens of thousands in a row end the process. Recording looks at every node.

So wherever an edge leaves a block of 1,024 sequence numbers, the consumer gets a second reference to its input. That
is released after the edge, into a queue that is emptied in a loop. Nothing lives longer than its consumer for it.
"""

from collections.abc import Iterator

from workbench.capture.compat import Node

BLOCK_BITS = 10
SAFE_DEPTH = 8_000
"""How many nodes may be looked at before a walk has to make them safe in this way."""
_KEY = "autograd-workbench inputs"

_waiting: list[list[Node]] = []
"""While this is not empty, a finalizer further up the stack is releasing what is in it."""


def _holding(inputs: list[Node]) -> Iterator[None]:
    """Hold a node's inputs, and release them without recursion when this generator dies with the node.

    Python drops an interrupt that lands in a finalizer. It acts on one only as a function begins, at a call and at the end of
    a loop's body. So this is no `__del__`, and its last part has no call and no loop of its own.
    """
    waiting = _waiting
    releasing_each = map(list.clear, waiting)
    try:
        yield
    finally:
        is_outermost = not waiting
        waiting += [inputs]
        if is_outermost:
            _ = [*releasing_each]  # this also gets to those that are added meanwhile
            del waiting[:]


def free_through_queue(consumer: Node, its_input: Node) -> None:
    """Have an input released from the queue when its consumer dies, and not from within the consumer's destructor."""
    metadata = consumer.metadata
    if _KEY not in metadata:
        inputs: list[Node] = []
        holder = _holding(inputs)
        next(holder)
        metadata[_KEY] = (inputs, holder)
    inputs, _ = metadata[_KEY]
    inputs.append(its_input)
