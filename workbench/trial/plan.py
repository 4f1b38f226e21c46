"""What a trial will replay. This is worked out before anything runs, so that it can be shown first."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from msgspec import structs

from workbench.errors import WorkbenchError
from workbench.findings.words import listed
from workbench.replay.dependencies import cells_needed
from workbench.replay.job import Job
from workbench.replay.origin import Origin
from workbench.replay.run import announcement
from workbench.replay.summary import Fault
from workbench.trace.records import Source

MOST_BACKWARDS_OF_A_FAILED_CELL = 20
"""The user may have interrupted it after hours, and a replay cannot know where."""
_MOST_NAMED_CELLS = 12


class Candidate(NamedTuple):
    """All that a trial knows of a repair."""

    number: int
    """Its position among the repairs of its finding."""
    title: str
    edited: Mapping[Source, str]
    """The new text of each source that it changes."""
    keeps_gradients: bool | None
    stops_learning: Collection[str]

    def text_of(self, cell: Source) -> str:
        """Return a cell's text with the repair. A cell is known by its text, since it may have been run again."""
        texts = {source.text: text for source, text in self.edited.items() if source.cell is not None}
        return texts.get(cell.text, cell.text)

    def applied_to(self, job: Job) -> Job:
        cells = [structs.replace(cell, text=self.text_of(cell)) for cell in job.cells]
        files = {source.name: text for source, text in self.edited.items() if source.cell is None}
        return structs.replace(job, cells=cells, files=job.files | files)


class Subject(NamedTuple):
    """All that a trial knows of a finding."""

    fault: Fault
    involved: Collection[Source]
    """The sources in which its events happened."""
    needs_nan_watch: bool
    has_reference: bool
    """Whether a run that copies every saved tensor has the true gradients."""


class Plan(NamedTuple):
    fault: Fault
    has_reference: bool
    candidates: Sequence[Candidate]
    """The repairs to try, until one holds."""
    job: Job
    """The program as it is."""
    job_with_all_cells: Job | None
    """What to replay if that is not enough. None if no cell was left out."""
    failed_cells: Collection[int]

    def announcement(self) -> str:
        opening = "The trial replays the code below a few times, in new processes."
        return announcement_of(self.job, self.job_with_all_cells, opening)


def announcement_of(job: Job, job_with_all_cells: Job | None, opening: str) -> str:
    """Return what the user is told before a job runs, and perhaps a second one with the other cells."""
    if job_with_all_cells is not None:
        others = [cell.name for cell in job_with_all_cells.cells if cell not in job.cells]
        opening += f" If these cells are not enough, it also runs {listed(others, _MOST_NAMED_CELLS)}."
    return announcement(job, opening)


def plan_for(origin: Origin | None, subject: Subject, candidates: Sequence[Candidate]) -> Plan:
    if origin is None:
        raise WorkbenchError(
            "There is no program to replay: try the repair in the notebook that recorded it, "
            "use `autograd-workbench run --try`, or call record() in the main script."
        )
    edited = [source for candidate in candidates for source in candidate.edited]
    job = Job(
        cells=_cells_to_replay(origin, [*edited, *subject.involved]),
        argv=list(origin.argv),
        is_module=origin.is_module,
        folder=origin.folder,
        files={source.name: source.text for source in edited if source.cell is None},
        recorded_cells=[source.cell for source in subject.involved if source.cell is not None],
        backward_limits=dict.fromkeys(origin.failed, MOST_BACKWARDS_OF_A_FAILED_CELL),
        watches_nan=subject.needs_nan_watch,
    )
    return Plan(subject.fault, subject.has_reference, candidates, job, with_all_cells(job, origin), origin.failed)


def with_all_cells(job: Job, origin: Origin) -> Job | None:
    """Return the job with every cell that has run, or None if it has them all."""
    return None if len(job.cells) == len(origin.cells) else structs.replace(job, cells=list(origin.cells))


def _cells_to_replay(origin: Origin, sources: Collection[Source]) -> list[Source]:
    if not origin.cells:
        return []
    required = {source.cell for source in sources if source.cell is not None}
    return cells_needed(origin.cells, origin.failed, required, origin.seen_bound)
