"""`run --try` and `run --patch`: what is done about the first finding, once the program has ended."""

import shlex
import traceback
from pathlib import Path
from typing import NamedTuple

from workbench.api.output_files import OutputFile, check_files
from workbench.command.console import tell
from workbench.errors import WorkbenchError
from workbench.explanation import Explanation
from workbench.files import write_atomically
from workbench.findings.summary import own_error
from workbench.options import ReplayOptions
from workbench.repair import patch
from workbench.repair.plan import Candidate
from workbench.repair.trial import run_trial_with_consent
from workbench.repair.verdict import Trial, Verdict
from workbench.replay.progress import ProgressLines


class RepairRequest(NamedTuple):
    tries: bool
    options: ReplayOptions
    patch: OutputFile | None
    folder: Path
    """Where the command was given. The program may have moved on from there."""


def deliver_repair(explanation: Explanation, request: RepairRequest) -> None:
    """Try the repairs and write the patch, as asked. No failure here changes the program's exit status."""
    try:
        trial = _try(explanation, request.options) if request.tries else None
        if request.patch is not None:
            _write_patch(explanation, trial, request.patch, request.folder)
    except WorkbenchError as error:
        tell(str(error))
    except Exception:
        tell(own_error(traceback.format_exc()))


def _try(explanation: Explanation, options: ReplayOptions) -> Trial | None:
    if not _has_repair(explanation):
        tell("There is no repair to try.")
        return None
    plan = explanation.plan(finding=0, repair=None, options=options)
    try:
        trial = run_trial_with_consent(plan, tell, ProgressLines(lambda line: tell(line, goes_on=True)))
    except KeyboardInterrupt:
        tell("The trial was interrupted.")
        return None
    tell(str(trial))
    return trial


def _has_repair(explanation: Explanation) -> bool:
    diagnoses = explanation.answer.diagnoses
    return bool(diagnoses and diagnoses[0].repairs)


def _write_patch(explanation: Explanation, trial: Trial | None, output: OutputFile, current: Path) -> None:
    """Write the patch. One without changes is written too, so that an earlier run's is not taken for this one's."""
    check_files([output])  # the program may have put a file of its own there by now
    try:
        repair = _repair_to_make(explanation, trial)
        changes = patch.changes_to_files(repair.edited)
    except WorkbenchError as reason:
        write_atomically(output.path, patch.as_patch("there is none.", [], current))
        tell(f"{reason} The patch {output.path} changes nothing.")
        return
    folder = patch.folder_to_apply_in(changes, current)
    write_atomically(output.path, patch.as_patch(repair.title, changes, folder))
    git = ["git"] if folder == current else ["git", "-C", str(folder)]
    is_near = folder == current and output.path.is_relative_to(current)
    command = shlex.join([*git, "apply", str(output.path.relative_to(current) if is_near else output.path)])
    has_passed = trial is not None and trial.holding_repair is not None
    status = "has passed its trial" if has_passed else "has not been proven by a trial"
    tell(f"The patch holds this repair, which {status}: {repair.title}\nMake it with: {command}")


def _repair_to_make(explanation: Explanation, trial: Trial | None) -> Candidate:
    """Return the first repair that has not failed a trial, or raise."""
    if not _has_repair(explanation):
        raise WorkbenchError("There is no edit to make.")
    tried = [] if trial is None else [trial, *trial.others]
    failed = sum(each.verdict == Verdict.NOT_REPAIRED for each in tried)
    if failed == len(explanation.answer.diagnoses[0].repairs):
        raise WorkbenchError("No repair has passed its trial; without --try you would get the first.")
    return explanation.candidate(finding=0, repair=failed)
