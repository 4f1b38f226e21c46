"""Follows NaN and infinite values through a forward pass, from the call that made them. Only `--nan` pays for this.

Many such values do no harm: a mask of minus infinity becomes zeros in a softmax. So nothing is reported here. Each
piece of memory that holds one remembers where it came from, and a backward that goes wrong asks about its loss.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from workbench.capture import compat
from workbench.capture.checks.nonfinite import listed_values, non_finite, readable_values
from workbench.capture.live.saves import tensors_in
from workbench.trace.records import Moment, NonFiniteValue

_DROP_DEAD_AT = 256
_MAX_OPERANDS = 3


class _Marked(NamedTuple):
    storage: compat.WeakStorage
    origin: NonFiniteValue


class NonFiniteValues:
    def __init__(self) -> None:
        self.enabled = False
        self._marked: dict[int, _Marked] = {}
        self._drop_dead_at = _DROP_DEAD_AT
        self._names_at: dict[int, tuple[str, ...]] = {}

    def restart(self) -> None:
        self._marked.clear()
        self._names_at.clear()

    def origin_of(self, tensors: list[Tensor]) -> NonFiniteValue | None:
        """Return where the values came from that make one of these tensors not finite."""
        origins = [self._known_origin(tensors[position]) for position in non_finite(tensors)]
        return min(filter(None, origins), key=_rank, default=None)

    @compat.isolated
    def after_call(
        self, call: str, arguments: list[Any], result: object, made: Moment, names_of: Callable[[Tensor], list[str]]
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
        self, call: str, arguments: list[Any], bad: list[Tensor], made: Moment, names_of: Callable[[Tensor], list[str]]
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
        produced = f"{listed_values(values[is_bad])} in {int(is_bad.sum())} of {is_bad.numel()} places"
        intact = [operand for operand in operands if not any(operand is tensor for tensor in overwritten)]
        unexplained = [operand for operand in bad_operands if any(operand is tensor for tensor in intact)]
        passed_on = [operand for operand in unexplained if not is_nan or _values(operand).isnan().any()]
        if passed_on:
            if made.site not in self._names_at:
                self._names_at[made.site] = tuple(names_of(passed_on[0]))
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
