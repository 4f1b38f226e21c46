"""Starts and stops the watching. One recorder can serve several recordings in turn, and so join their graphs."""

import os
import sys
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from workbench.capture import autograd_errors, compat, thinning
from workbench.capture.events.backward import Backwards
from workbench.capture.events.carried import CarriedTensors
from workbench.capture.events.detaches import Detaches
from workbench.capture.events.failures import log_unfinished_reduction
from workbench.capture.events.writes import Writes
from workbench.capture.hooks.mode import RecordingMode
from workbench.capture.hooks.patches import Patches
from workbench.capture.periodic import PeriodicTasks
from workbench.capture.program.edited_files import changed_files
from workbench.capture.program.libraries import library_lines
from workbench.capture.program.names import local_values
from workbench.capture.program.sources import CellFinder
from workbench.capture.state import State
from workbench.capture.waypoints import Listener, Waypoints
from workbench.options import Options
from workbench.trace.records import Gap
from workbench.trace.tables import NONE, nodes_before
from workbench.trace.trace import Notes, Trace


class JoinPoint(NamedTuple):
    """Marks where a recording within another began, by the time and the counts so far."""

    time: int
    nodes: int
    writes: int
    backwards: int
    repeated_conflicts: int
    gaps: int


class Recorder:
    running: "Recorder | None" = None
    """The patches are process-wide, so at most one recorder runs at a time."""

    def __init__(self) -> None:
        state = State()
        self._state = state
        self._carried = CarriedTensors(state)
        self._detaches = Detaches(state)
        self._backwards = Backwards(state)
        self._periodic_tasks = PeriodicTasks(state)
        self._mode = RecordingMode(state, Writes(state), self._carried, self._detaches, self._periodic_tasks)
        self._patches: Patches | None = None

    @property
    def reusable(self) -> bool:
        """Whether another recording can go on from this one's trace."""
        notes = self._state.log.notes
        has_failed = any(gap.reason == "fault" for gap in notes.gaps)
        return self._state.on_recorded_thread() and not has_failed and not changed_files(notes)

    def progress(self) -> tuple[int, int]:
        """Return the numbers of nodes and of backwards so far. This is safe to call from another thread."""
        return self._node_count(), self._state.log.notes.backward_count

    def _node_count(self) -> int:
        return self._state.nodes.end() - nodes_before(self._state.log.notes.start)

    def on_recorded_thread(self) -> bool:
        return self._state.on_recorded_thread()

    def join(self, options: Options) -> JoinPoint:
        """Begin a recording within the running one."""
        state = self._state
        notes = state.log.notes
        state.use_nan_hooks |= options.nan
        state.non_finite_values.enabled |= options.nan
        state.guarded(self._backwards.gradients.finish)
        state.measurements.add(options.watch, options.values, state.namespaces[0])
        self._backwards.restart()
        return JoinPoint(
            time=state.log.now(),
            nodes=self._node_count(),
            writes=notes.write_count,
            backwards=notes.backward_count,
            repeated_conflicts=notes.repeated_conflicts,
            gaps=len(notes.gaps),
        )

    def weight_of(self, leaf: torch.Tensor) -> int:
        """Return a leaf's position among the trace's weights, or `NONE` if it is not one of them."""
        return self._state.weights.find(leaf, compat.storage_of(leaf))

    def start(
        self, options: Options, outside: CodeType | None, namespace: Mapping[str, Any], find_cell: CellFinder | None
    ) -> None:
        """Begin a recording. `outside` is the code that calls the recorded code: stacks end there."""
        state = self._state
        state.log.forget_findings()
        with state.lock, compat.no_torch_function():
            thinning.thin(state, ongoing=False)
        _reset(state.log.notes, start=state.log.now())
        state.stacks.stop = outside
        state.stacks.find_cell = find_cell
        state.namespaces = [namespace]
        state.use_nan_hooks = options.nan
        state.non_finite_values.enabled = options.nan
        state.measurements.restart()
        state.measurements.add(options.watch, options.values, namespace)
        for part in (state, self._carried, self._detaches, self._backwards, self._periodic_tasks):
            part.restart()
        with compat.no_torch_function():
            for named in state.scopes().names.tensors:
                state.live_tensors.add_leftover(named.tensor)
        self._patches = Patches(state, self._mode, self._backwards, self._detaches)
        Recorder.running = self
        state.active = True
        try:
            self._patches.install()
        except BaseException:
            self.uninstall()
            raise

    def tell(self, listener: Listener) -> None:
        """Hand the program to a listener at each waypoint, until this recording ends."""
        self._state.on_phase = Waypoints(self._state, listener).on_phase

    def uninstall(self) -> None:
        """Stop watching, and put back everything that was patched."""
        self._state.active = False
        self._state.on_phase = None
        Recorder.running = None
        if self._patches:
            self._patches.uninstall()
            self._patches = None
        self._state.stacks.unmark(sys._getframe())

    def trace(
        self, error: BaseException | None, frame: FrameType | None = None, since: JoinPoint | None = None
    ) -> Trace:
        """Return what has been recorded, or only what came since a `join`. `frame` is that of the recorded function."""
        state = self._state
        try:
            with state.lock, compat.no_torch_function():
                if error is not None and autograd_errors.failure_reason(error) == "unreduced":
                    log_unfinished_reduction(state, error, self._raised_at(error))
                self._log_final_state(local_values(frame) if frame else {})
                self._match_error_to_records(error)
            state.log.notes.library_lines = library_lines(state.log.notes)
            state.log.notes.changed_files = changed_files(state.log.notes)
        except Exception:
            state.stop_after_own_error()
        notes = state.log.notes
        notes.end = state.log.now()
        notes.node_count = self._node_count()
        notes.outcome = _outcome(error)
        with state.lock:
            trace = state.log.freeze(state.nodes.table())
        failure = trace.notes.failure
        if failure and failure.reason != autograd_errors.failure_reason(error):  # the program has dealt with that error
            trace.notes.failure = None
        if since:
            _drop_records_before(trace.notes, since)
            if Recorder.running is not self:
                trace.notes.gaps.append(Gap("outlived"))
        return trace

    def _log_final_state(self, variables: Mapping[str, Any]) -> None:
        """Log the graphs, weights and watched tensors as the program has left them."""
        state = self._state
        state.assign_unseen_nodes()
        self._backwards.gradients.finish()
        scopes = state.scopes(variables=variables)
        state.snapshot_live_graphs(None, None, scopes)
        state.silent.prune()
        state.name_weights(scopes)
        state.weights.name_lost_parameters(scopes)
        state.modules.name(scopes)
        state.weights.check_versions(scopes)
        state.measurements.sample_in([{**state.namespaces[0], **variables}])
        state.measurements.finish()

    def _match_error_to_records(self, error: BaseException | None) -> None:
        """Drop the refused writes that did no harm, and log a gap for an autograd error that no conflict explains."""
        log = self._state.log
        notes = log.notes
        if not autograd_errors.is_refused_write(error):
            # A library may try a write and fall back when it is refused. That is not the user's fault.
            notes.refusals[:] = [refusal for refusal in notes.refusals if self._is_users_own(refusal.site)]
        kind = autograd_errors.conflict_kind(error)
        if error is not None and kind and not any(conflict.kind == kind for conflict in notes.conflicts):
            log.gap(Gap("unexplained", kind, self._raised_at(error)))

    def _is_users_own(self, site: int) -> bool:
        """Return whether the code that called torch at a site is the user's, and no library's."""
        notes = self._state.log.notes
        frames = [notes.frames[frame] for frame in notes.sites[site].frames]
        outside = [frame for frame in frames if not notes.sources[frame.source].name.startswith(compat.TORCH_FOLDER)]
        return bool(outside) and outside[-1].user

    def _raised_at(self, error: BaseException) -> int:
        location = self._state.stacks.locate_traceback(error.__traceback__)
        return self._state.loops.site(location) if location else NONE


def _reset(notes: Notes, start: int) -> None:
    """Clear the counts and flags that belong to one recording."""
    notes.start = start
    notes.thinned = False
    notes.frozen = []
    notes.torch_version = str(torch.__version__)
    notes.write_count = 0
    notes.backward_count = 0
    notes.repeated_conflicts = 0
    for weight in notes.weights:
        weight.optimizer = 0
        weight.has_gradient = False
        weight.first_gradient = 0
        weight.last_gradient = 0


def _drop_records_before(notes: Notes, since: JoinPoint) -> None:
    """Reduce the notes to those of a recording within another."""
    start = since.time
    notes.start = start
    lasting_gaps = [gap for gap in notes.gaps[: since.gaps] if gap.reason in ("fault", "scaled")]
    notes.gaps = lasting_gaps + notes.gaps[since.gaps :]
    notes.node_count -= since.nodes
    notes.write_count -= since.writes
    notes.backward_count -= since.backwards
    notes.repeated_conflicts -= since.repeated_conflicts
    notes.conflicts = [conflict for conflict in notes.conflicts if conflict.backward >= start]
    notes.non_finite = [record for record in notes.non_finite if record.backward >= start]
    notes.refusals = [refusal for refusal in notes.refusals if refusal.time >= start]
    notes.rebuilt = [made for made in notes.rebuilt if made.time >= start]
    notes.reuses = [reuse for reuse in notes.reuses if reuse.update.time >= start]
    notes.optimizer_uses = [use for use in notes.optimizer_uses if use.last_step >= start]
    notes.snapshots = [snapshot for snapshot in notes.snapshots if snapshot.time >= start]


def _outcome(error: BaseException | None) -> Any:
    """Return how the recorded code ended, as `Notes.outcome` puts it."""
    if error is None or isinstance(error, SystemExit):
        return "completed"
    if isinstance(error, torch.OutOfMemoryError) or autograd_errors.is_out_of_memory(error):
        return "out_of_memory"
    if autograd_errors.kind_of(error) or autograd_errors.failure_reason(error):
        return "autograd_error"
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return "failed"


def _stop_in_child() -> None:
    """Stop recording in a forked process, such as a DataLoader's worker, which has nobody to report to."""
    if Recorder.running:
        Recorder.running.uninstall()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
