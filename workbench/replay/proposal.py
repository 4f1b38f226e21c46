"""What would be replayed, and how it would be confined. This is worked out first, so that the user can see it."""

import builtins
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
from msgspec import structs

from workbench.findings.words import listed, printable
from workbench.options import ReplayOptions
from workbench.replay.dependencies import cells_needed
from workbench.replay.effects import Effects, effects_of
from workbench.replay.gpu import shortage_of_gpu_memory
from workbench.replay.job import Job
from workbench.replay.magics import does_nothing_in_a_replay
from workbench.replay.origin import Origin
from workbench.replay.sandbox.confinement import Confinement, Harm
from workbench.replay.sandbox.probe import best_confinement
from workbench.trace.records import Source

_MOST_BACKWARDS_OF_A_FAILED_CELL = 20
"""The user may have interrupted it after hours, and a replay cannot know where."""
_OTHER_SCRIPT = re.compile(r"^\s*%run\b", re.MULTILINE)
_SHELL_COMMAND = re.compile(r"^\s*(?:[\w., ]+=\s*)?![^=]|^%%(?:bash|sh|shell|script)\b", re.MULTILINE)


@dataclass(frozen=True)
class Proposal:
    origin: Origin
    options: ReplayOptions
    confinement: Confinement
    jobs: Sequence[Job]
    """Each has more cells than the one before, and runs only if that one was not enough."""

    @property
    def needs_consent(self) -> bool:
        return not self.confinement.has_namespaces and not self.options.allow_unconfined

    @property
    def other_cells(self) -> list[Source]:
        """The cells that have run, and that no job has."""
        return _cells_beyond(self.jobs[-1], self.origin.cells)

    def with_other_cells(self) -> "Proposal":
        """Return what remains to be tried once these jobs were not enough: every cell that has run."""
        return replace(self, jobs=[structs.replace(self.jobs[-1], cells=list(self.origin.cells))])

    def announcement(self, opening: str) -> str:
        """Return what the user is told before a replay starts. It is saved with a notebook, so it has no source."""
        first, *later = self.jobs
        lines = [opening, *(f"  {part}" for part in _parts_of(first, self.origin))]
        if later:
            lines.append("If these cells are not enough, it also runs:")
            lines += [f"  {part}" for part in _described(_cells_beyond(first, later[-1].cells), self.origin)]
        lines += _protection(self.confinement)
        lines += shortage_of_gpu_memory()
        return printable("\n".join(lines))

    def about_other_cells(self) -> str:
        """Return what the user is told before being asked for the other cells."""
        opening = "These cells have run too. By their source, the failure does not use them, so they were left out:"
        parts = _described(self.other_cells, self.origin)
        return printable("\n  ".join([opening, *parts]))


def propose(origin: Origin, job: Job, options: ReplayOptions, required: Collection[int] = ()) -> Proposal:
    """Return a proposal to run the origin as the job says. `required` are cells to replay even if they seem unneeded."""
    limits = dict.fromkeys(origin.failed, _MOST_BACKWARDS_OF_A_FAILED_CELL)
    job = structs.replace(
        job,
        argv=list(origin.argv),
        is_module=origin.is_module,
        folder=origin.folder,
        backward_limits=limits,
        began_at=psutil.Process().create_time(),
    )
    jobs = [job]
    if origin.cells:
        jobs = [structs.replace(job, cells=cells_needed(origin, required))]
        wider_choices = [cells_needed(origin, required, with_leftovers=True)]
        if options.allow_other_cells:
            wider_choices.append(list(origin.cells))
        for cells in wider_choices:
            if _cells_beyond(jobs[-1], cells):
                jobs.append(structs.replace(job, cells=cells))
    return Proposal(origin, options, best_confinement(options.allow_network), jobs)


def _cells_beyond(job: Job, cells: Sequence[Source]) -> list[Source]:
    known = set(job.cells)
    return [cell for cell in cells if cell not in known and not does_nothing_in_a_replay(cell.text)]


def _parts_of(job: Job, origin: Origin) -> list[str]:
    if job.cells:
        return _described(job.cells, origin)
    program, *arguments = job.argv
    name = f"-m {program}" if job.is_module else Path(program).name
    return [f"{name}, with the same arguments" if arguments else name]


def _described(cells: Sequence[Source], origin: Origin) -> list[str]:
    """Return a line for each cell by which the user will know it: its number, and the names that it sets."""
    return [f"{each.source.name}  {_description(each)}".rstrip() for each in effects_of(cells, origin.seen_bound)]


def _description(cell: Effects) -> str:
    facts = []
    if variables := sorted(cell.defines - cell.imports):
        facts.append(f"sets {listed(variables, 4)}")
    elif cell.imports:
        facts.append(f"imports {listed(sorted(cell.imports), 4)}")
    elif used := sorted(cell.needs - vars(builtins).keys()):
        facts.append(f"uses {listed(used, 4)}")
    if _SHELL_COMMAND.search(cell.source.text):
        facts.append("runs a shell command")
    if _OTHER_SCRIPT.search(cell.source.text):
        facts.append("runs a script")
    return "; ".join(facts)


def _protection(confinement: Confinement) -> list[str]:
    if confinement.has_own_network:
        return ["Your files stay as they are, and so do your other processes. The replay has no network."]
    if confinement.has_namespaces:
        return [f"Your files stay as they are, and so do your other processes. The replay can {Harm.NETWORK}."]
    return [
        f"A replay cannot be confined here: {confinement.obstacle}.",
        "What it writes from Python or with torch.save goes to a scratch folder. But it can:",
        *(f"  - {harm}" for harm in confinement.unprevented),
    ]
