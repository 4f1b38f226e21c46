"""A trace together with the indexes that every explanation of it shares."""

import copy
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from workbench.analysis.edges import Edges, weight_of
from workbench.analysis.iterations import Iterations
from workbench.analysis.modules import ModuleTree
from workbench.analysis.training import Training
from workbench.analysis.versions import Versions
from workbench.trace.records import Conflict, Frame, Holder, NamedOptimizer, Sharers, Source
from workbench.trace.tables import NONE
from workbench.trace.trace import Trace

_RESHAPING = re.compile(r"(T|Transpose|View|ToCopy|Permute|Expand|Unsqueeze|Squeeze|Split|Select|Slice)Backward\d")
_MOST_RESHAPES = 4


class Run:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.notes = trace.notes
        self.edges = Edges(trace)
        self.iterations = Iterations(trace)
        self._weights_reached: dict[int, list[int]] = {}

    def with_sources(self, sources: list[Source]) -> "Run":
        """Return the same run with other texts. The indexes, which are slow to make for a large trace, are shared."""
        other = copy.copy(self)
        other.trace = self.trace.with_sources(sources)
        other.notes = other.trace.notes
        return other

    @cached_property
    def versions(self) -> Versions:
        return Versions(self.trace, self.edges)

    @cached_property
    def modules(self) -> ModuleTree:
        return ModuleTree(self.trace)

    @cached_property
    def training(self) -> Training:
        return Training(self.trace)

    def was_at_rest(self, time: int) -> bool:
        """Return whether the recorder was resting at this time, so that a node's site is that of an earlier iteration."""
        rests = self.notes.rests
        following = bisect_right(rests, time, key=lambda rest: rest.start)
        return following > 0 and time < rests[following - 1].end

    def weight_names(self, weights: Iterable[int]) -> list[str]:
        """Return the names of those weights that have one, each once."""
        names = [self.notes.weights[weight].name for weight in weights if weight != NONE]
        return list(dict.fromkeys(name for name in names if name))

    def weight_behind(self, node: int) -> str:
        """Return the name of the weight that a node is, or merely reshapes."""
        weight = self.reshaped_weight(node)
        return "" if weight is None else self.notes.weights[weight].name

    def reshaped_weight(self, node: int) -> int | None:
        for _ in range(_MOST_RESHAPES):
            inputs = self.edges.inputs(node)
            if node > 0 and len(inputs) == 1 and _RESHAPING.fullmatch(self.trace.operation_of(node)):
                node = inputs[0]
        return weight_of(node)

    def root_of(self, backward: int) -> int | None:
        """Return the node at which the backward of this time started."""
        row = self.trace.backward(backward)
        return None if row is None else int(row["root"])

    def nodes_reached_by(self, backward: int) -> set[int]:
        """Return the graph of the backward of this time, leaves included."""
        root = self.root_of(backward)
        return set() if root is None else self.edges.below([root])

    def weights_reached_by(self, backward: int) -> set[int]:
        """Return the weights to which the backward of this time leads."""
        if backward not in self._weights_reached:
            root = self.root_of(backward)
            self._weights_reached[backward] = [] if root is None else self.edges.weights_below([root])
        return set(self._weights_reached[backward])

    def has_reentrant_checkpoint(self, backward: int) -> bool:
        """Return whether a backward's graph hides weights inside a checkpoint, which also forbids `inputs=`."""
        nodes = self.nodes_reached_by(backward)
        return any(self.trace.operation_of(node) == "CheckpointFunctionBackward" for node in nodes if node > 0)

    def conflict_that_raised(self, backward: int) -> Conflict:
        """Return the conflict on which a failed backward stopped."""
        return self._first_conflicts[backward]

    @cached_property
    def _first_conflicts(self) -> dict[int, Conflict]:
        return {conflict.backward: conflict for conflict in reversed(self.notes.conflicts)}

    @cached_property
    def aliases(self) -> dict[int, tuple[str, ...]]:
        """The local names that the target of the write at each site went by."""
        return dict(self.notes.aliases)

    def sharers_at(self, site: int) -> Sharers | None:
        """Return who shared the memory that a site wrote to. The recorder searches once for each chain of the user's calls."""
        return self._sharers.get(self._users_frames(site))

    @cached_property
    def _sharers(self) -> dict[tuple[Frame, ...], Sharers]:
        return {self._users_frames(each.site): each for each in reversed(self.notes.sharers)}

    def _users_frames(self, site: int) -> tuple[Frame, ...]:
        return tuple(frame for frame in self.trace.stack(site) if frame.user)

    def names_of(self, node: int) -> list[str]:
        """Return the names that held a node in any snapshot, each once."""
        return list(dict.fromkeys(holder.name for holder in self._holders.get(node, ())))

    @cached_property
    def _holders(self) -> dict[int, dict[Holder, None]]:
        found: dict[int, dict[Holder, None]] = defaultdict(dict)
        for snapshot in self.notes.snapshots:
            for node, holder in snapshot.holders:
                found[node][holder] = None
        return found

    def optimizers_at(self, backward: int) -> Sequence[NamedOptimizer]:
        """Return the optimizers that were seen when the backward of this time failed."""
        return self._optimizers.get(backward, ())

    @cached_property
    def _optimizers(self) -> dict[int, list[NamedOptimizer]]:
        found = defaultdict(list)
        for named in self.notes.optimizers:
            found[named.backward].append(named)
        return found

    def module_depth(self, site: int) -> int:
        """Return how many calls of a module were under way at a site."""
        return sum(frame.function == "Module._call_impl" for frame in self.trace.stack(site))
