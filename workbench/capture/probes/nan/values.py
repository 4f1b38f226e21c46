"""Follows NaN and infinite values through a forward pass, from the call that made them.

Many such values do no harm: a mask of minus infinity becomes zeros in a softmax. So nothing is reported here. Each
piece of memory that holds one remembers where it came from, and a backward that goes wrong asks about its loss.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from workbench.capture import compat
from workbench.capture.live.nodes import Nodes
from workbench.capture.live.saves import saves_of, tensors_in
from workbench.capture.probes.nan.formulas import bad_values, listed_values, non_finite, readable_values
from workbench.capture.program.scopes import Scopes
from workbench.trace.records import Moment, NonFiniteValue, forward_name

_DROP_DEAD_AT = 256
_MAX_OPERANDS = 3


class _Marked(NamedTuple):
    storage: compat.WeakStorage
    origin: NonFiniteValue


class NonFiniteValues:
    def __init__(self) -> None:
        self._marked: dict[int, _Marked] = {}
        self._drop_dead_at = _DROP_DEAD_AT
        self._names_at: dict[int, tuple[str, ...]] = {}

    def origin_of(self, tensors: list[Tensor]) -> NonFiniteValue | None:
        """Return where the values came from that make one of these tensors not finite."""
        origins = [self._known_origin(tensors[position]) for position in non_finite(tensors)]
        return min(filter(None, origins), key=_rank, default=None)

    @compat.isolated
    def after_call(
        self,
        call: str,
        arguments: list[Any],
        result: object,
        made: Moment,
        names_of: Callable[[Tensor], tuple[str, ...]],
    ) -> None:
        """Mark the results of a call that are not finite. For a call that returns nothing, that is its first argument."""
        results = tensors_in(arguments[:1] if result is None else result)
        bad_results = [results[position] for position in non_finite(results)]
        if not bad_results:
            return
        origin = self._origin(call, arguments, bad_results, made, names_of)
        for tensor in bad_results:
            if storage := compat.storage_of(tensor):
                self._marked[storage] = _Marked(compat.WeakStorage(tensor), origin)
        self._drop_dead()

    def _origin(
        self,
        call: str,
        arguments: list[Any],
        bad: list[Tensor],
        made: Moment,
        names_of: Callable[[Tensor], tuple[str, ...]],
    ) -> NonFiniteValue:
        """Return the origin that a call's bad results inherit, or else the call itself."""
        operands = tensors_in(arguments)
        overwritten = [operand for operand in operands if any(operand is tensor for tensor in bad)]
        bad_operands = [operands[position] for position in non_finite(operands)]
        values = _values(bad[0])
        is_nan = bool(values.isnan().any())
        inherited = [origin for operand in bad_operands if (origin := self._known_origin(operand))]
        # An infinity that the program wrote or brought along is a mask. The fault is the call that makes NaN of it.
        inherited = [origin for origin in inherited if not (is_nan and _is_mask(origin))]
        if inherited:
            return min(inherited, key=_rank)

        is_bad = ~values.isfinite()
        produced = bad_values(values)
        intact = [operand for operand in operands if not any(operand is tensor for tensor in overwritten)]
        unexplained = [operand for operand in bad_operands if any(operand is tensor for tensor in intact)]
        passed_on = [operand for operand in unexplained if not is_nan or _values(operand).isnan().any()]
        if passed_on:
            if made.site not in self._names_at:
                self._names_at[made.site] = names_of(passed_on[0])
            return NonFiniteValue(made, call, produced, "given", names=self._names_at[made.site])
        if any(type(argument) is float and not math.isfinite(argument) for argument in arguments):
            return NonFiniteValue(made, call, produced, "written")
        inputs = [_describe(operand, is_bad) for operand in intact[:_MAX_OPERANDS]]
        return NonFiniteValue(made, call, produced, "computed", tuple(filter(None, inputs)))

    def _known_origin(self, tensor: Tensor) -> NonFiniteValue | None:
        marked = self._marked.get(compat.storage_of(tensor))
        return marked.origin if marked else None

    def _drop_dead(self) -> None:
        if len(self._marked) > self._drop_dead_at:
            self._marked = {key: marked for key, marked in self._marked.items() if not marked.storage.expired()}
            self._drop_dead_at = _DROP_DEAD_AT + 2 * len(self._marked)


@compat.isolated
def first_saved(graph: dict[compat.Node, int], nodes: Nodes, scopes: Scopes) -> NonFiniteValue | None:
    """Return the first operand that a graph has saved and that is not finite. That is all that an unwatched forward tells."""
    for node in sorted(graph, key=graph.__getitem__):
        operands = [save.tensor for save in saves_of(node) if not save.slot.startswith("result")]
        if bad := non_finite(operands):
            operand = operands[bad[0]]
            made = Moment(graph[node], nodes.site_of(graph[node]))
            names = scopes.of_storage(compat.storage_of(operand))
            return NonFiniteValue(
                made, forward_name(type(node).__name__), bad_values(_values(operand)), "saved", (), names
            )
    return None


def _is_mask(origin: NonFiniteValue) -> bool:
    return origin.how != "computed" and "nan" not in origin.produced


def _rank(origin: NonFiniteValue) -> tuple[bool, int]:
    return _is_mask(origin), origin.made.time


def _values(tensor: Tensor) -> Tensor:
    values = readable_values(tensor)
    assert values is not None
    return values


def _describe(operand: Tensor, is_bad: Tensor) -> str:
    """Say what an operand held where the result went wrong, or '' if that cannot be read."""
    values = readable_values(operand)
    if values is None:
        return ""
    if values.numel() <= 1:
        return f"the single value {listed_values(values)}" if values.numel() else "empty"
    if values.shape == is_bad.shape:
        return listed_values(values[is_bad.to(values.device)])
    return f"between {float(values.min()):.6g} and {float(values.max()):.6g}"
