"""Finds the writes behind PyTorch's error about a variable that was modified by an in-place operation."""

from collections.abc import Iterator

from workbench.analysis.events import Event
from workbench.analysis.history import VersionHistory
from workbench.findings.context import Context
from workbench.findings.finding import Finding
from workbench.findings.shared.changes.find import by_writing_line, changed
from workbench.findings.shared.unexplained import unexplained_errors
from workbench.trace.records import Conflict
from workbench.trace.tables import FIRST_TIME, NONE, between
from workbench.trace.trace import Trace


def find(context: Context) -> Iterator[Finding]:
    histories = _Histories(context.trace)
    for conflicts in by_writing_line(context, "stale", histories.writes_of):
        last_backward = conflicts[-1].backward  # that one may have ended the run
        finding = changed(context, conflicts, last_backward, histories.writes_of)
        raised_on = context.run.conflict_that_raised(last_backward)
        finding.raised = any(conflict is raised_on for conflict in conflicts)
        finding.saved_version = histories.saved_version(finding.conflict)
        yield finding
    yield from unexplained_errors(context, "stale")


class _Histories:
    """Thousands of conflicts can be about one tensor, so each tensor's history is worked out once."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._histories: dict[object, VersionHistory] = {}

    def _of(self, conflict: Conflict) -> VersionHistory:
        key = (conflict.backward, conflict.storage, conflict.weight, conflict.version)
        if key not in self._histories:
            self._histories[key] = VersionHistory(self._trace, conflict)
        return self._histories[key]

    def writes_of(self, conflict: Conflict, most: int | None = None) -> list[Event]:
        return self._of(conflict).writes_after_save(conflict, most)

    def saved_version(self, conflict: Conflict) -> int | None:
        if conflict.node < FIRST_TIME:
            return None
        saves = between(self._trace.saves, conflict.node, conflict.node + 1)
        saves = saves[saves["storage"] == conflict.storage]
        seen = saves[(saves["weight"] == conflict.weight) | (saves["weight"] == NONE)]["version"].tolist()
        versions = [version for version in seen if version != conflict.version]
        if (worked_out := self._of(conflict).saved_version(conflict)) is not None:
            versions.append(worked_out)
        return min(versions, default=None)
