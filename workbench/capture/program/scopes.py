"""The variables of the user's frames at the moment of a call, and the names that they give to a tensor's memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from types import FrameType
from typing import Any

from torch import Tensor

from workbench.capture import compat
from workbench.capture.program.names import Names, Scope, local_values
from workbench.capture.program.stacks import Place, live_frames
from workbench.trace.records import Holder

_MOST_NAMES = 6


class Scopes:
    """Searches on first use. Do not keep one: it holds frames and tensors."""

    def __init__(
        self, outer: list[Mapping[str, Any]], place: Place | None = None, frame: FrameType | None = None
    ) -> None:
        self._outer = outer
        self._stack = list(live_frames(place, frame))[::-1] if place and frame else []

    def _locals(self) -> Iterator[Scope]:
        for link, frame in self._stack:
            if link.call.origin.user and frame.f_code.co_name != "<module>":
                yield link.call.depth, local_values(frame)

    def _globals(self) -> list[Scope]:
        spaces = [*self._outer, *(frame.f_globals for link, frame in self._stack if link.call.origin.user)]
        return [(-1, space) for space in {id(space): space for space in spaces}.values()]

    @cached_property
    def names(self) -> Names:
        return Names([*self._globals(), *self._locals()])

    @cached_property
    def _by_storage(self) -> dict[int, list[tuple[Holder, Tensor]]]:
        found = defaultdict(list)
        for holder, tensor in self.names.tensors:
            found[compat.storage_of(tensor)].append((holder, tensor))
        return found

    def of_storage(self, storage: int) -> tuple[str, ...]:
        """A module's own name for the memory first, then whole tensors before views."""
        found = sorted(
            self._by_storage.get(storage, []) if storage else [],
            key=lambda pair: (not is_module_member(pair[0]), pair[1]._is_view()),
        )
        return tuple(dict.fromkeys(holder.name for holder, _ in found))[:_MOST_NAMES]

    def holders_of(self, tensor: Tensor) -> tuple[Holder, ...]:
        """How each frame in turn reaches this very tensor."""
        searches = [Names(self._globals()), *(Names([scope]) for scope in self._locals())]
        return tuple(
            holder
            for names in searches
            for holder in [holder for holder, other in names.tensors if other is tensor][:_MOST_NAMES]
        )

    def local_aliases(self, storage: int) -> tuple[str, ...]:
        """The plain variables of the innermost user function that share the memory."""
        link, frame = next((pair for pair in reversed(self._stack) if pair[0].call.origin.user), (None, None))
        values = local_values(frame).items() if link and frame else ()
        return tuple(
            name
            for name, value in values
            if issubclass(type(value), Tensor) and not name.startswith("_") and compat.storage_of(value) == storage
        )[:_MOST_NAMES]


def is_module_member(holder: Holder) -> bool:
    return bool(holder.steps) and holder.steps[-1][1] == "module"
