"""The process that a trial starts: it runs one `Replay` and writes what happened."""

import contextlib
import importlib.machinery
import linecache
import os
import random
import re
import sys
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from workbench import launch
from workbench.capture.recorder import Recorder
from workbench.cells import Cells
from workbench.diagnose import diagnose
from workbench.diagnose.ungraded import find_ungraded
from workbench.graph.run import Run
from workbench.options import Options
from workbench.render import wording
from workbench.render.card import plain
from workbench.syntax.code import Program
from workbench.trace.trace import Trace
from workbench.trial.plan import Replay
from workbench.trial.verdict import Found, Outcome

_OUR_MAGICS = re.compile(
    r"^(?=%%?gradcheck\b|%(?:re)?load_ext\s+workbench\b|%matplotlib\b|[%!](?:pip|conda)\b)", re.MULTILINE
)


def _overlay(files: dict[str, str]) -> None:
    """Have imports and tracebacks use these texts, and leave the files alone."""
    loader: Any = importlib.machinery.SourceFileLoader
    from_disk = loader.get_code

    def get_code(self: Any, name: str) -> Any:
        return (
            compile(files[self.path], self.path, "exec", dont_inherit=True)
            if self.path in files
            else from_disk(self, name)
        )

    loader.get_code = get_code
    for path, text in files.items():
        linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)


def _copying_saves() -> contextlib.AbstractContextManager[None]:
    """Gives a backward that no write can affect."""
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor)


def _run_cells(job: Replay, recorder: Recorder) -> tuple[Trace, BaseException | None]:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell: Any = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    for cell in job.cells:
        is_last = cell is job.cells[-1]
        is_checked = is_last or cell.text.startswith("%%gradcheck")
        if is_checked:
            recorder.start(Options(job.nan), type(shell).run_code.__code__, shell.user_ns, Cells(shell).find)
            recorder.keep_gradients(job.gradients_at if is_last else None)
        shell.execution_count = cell.cell
        result = shell.run_cell(re.sub(r"\A#.*\n(?=%%)", "", _OUR_MAGICS.sub("# ", cell.text)), store_history=True)
        error = result.error_in_exec or result.error_before_exec
        if is_checked:
            recorder.uninstall()
            trace = recorder.trace(error)
    return trace, error


def _run_script(job: Replay, recorder: Recorder) -> tuple[Trace, BaseException | None]:
    code, namespace = launch.prepare(job.argv[0], job.argv[1:], is_module=False)
    recorder.start(Options(job.nan), launch.run.__code__, namespace, None)
    recorder.keep_gradients(job.gradients_at)
    error = launch.run(code, namespace)
    recorder.uninstall()
    return recorder.trace(error), error


def main(folder: Path) -> None:
    job = msgspec.json.decode((folder / "job.json").read_bytes(), type=Replay)
    _overlay(job.files)
    # Every replay starts from the same random state, so that their gradients can be compared.
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    recorder = Recorder()
    with _copying_saves() if job.copy_saves else contextlib.nullcontext():
        trace, error = (_run_cells if job.cells else _run_script)(job, recorder)
    if isinstance(error, SystemExit) and not error.code:
        error = None
    run = Run(trace)
    faults = diagnose(run, Program(trace))
    cards = wording.answer(run, faults, [[] for _ in faults]).cards
    backwards = [trace.backward(fault.time) for fault in faults]
    outcome = Outcome(
        error=None if error is None else f"{type(error).__name__}: {error}".partition("\n")[0][:200],
        findings=[
            Found(fault.kind, plain(card.headline), None if row is None else int(row["number"]))
            for fault, card, row in zip(faults, cards, backwards, strict=True)
        ],
        trained=[weight.name for weight in trace.notes.weights if weight.name and weight.has_gradient],
        reached=run.weight_names(run.edges.weights_below(trace.backwards["root"].tolist())),
        ungraded=[name for found in find_ungraded(run) for name in found.names],
    )
    np.savez(folder / "gradients.npz", *recorder.gradients.values())
    outcome.gradient_names = list(recorder.gradients)
    (folder / "outcome.json").write_bytes(msgspec.json.encode(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    os._exit(0)  # threads that the program left running must not keep the trial waiting
