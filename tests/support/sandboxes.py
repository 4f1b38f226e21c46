"""Replays scripts under each kind of confinement that a system may be left with."""

import contextlib
import functools
import sys
import textwrap
import threading
import time

import pytest

from workbench.replay.job import Job
from workbench.replay.run import replay_in
from workbench.replay.sandbox import probe
from workbench.replay.sandbox.process import Sandbox
from workbench.replay.sandbox.redirection import enforcement

KINDS = ["namespaces", "landlock", "redirects alone"]


@functools.cache
def has_namespaces():
    return probe.best_confinement(allows_network=False).has_namespaces


def require_namespaces():
    if not has_namespaces():
        pytest.skip("this system does not allow namespaces")


def limit_to(kind, patch, folder):
    """Take away the better kinds. `folder` gets a module that hides Landlock from new processes too."""
    if kind == "namespaces":
        require_namespaces()
        return
    patch.setattr(probe, "_obstacle_to_namespaces", lambda: "the test forbids it")
    if kind == "landlock" and not enforcement.protects_files():
        pytest.skip("this system has no Landlock")
    if kind == "redirects alone":
        (folder / "landlock.py").write_text("raise ImportError")
        patch.syspath_prepend(folder)
        patch.setitem(sys.modules, "landlock", None)


@contextlib.contextmanager
def sandbox_of(kind, folder, allows_network=False):
    with pytest.MonkeyPatch.context() as patch:
        limit_to(kind, patch, folder)
        with Sandbox.create(probe.best_confinement(allows_network)) as sandbox:
            yield sandbox


def replay_script(sandbox, script, text, *arguments, folder=None):
    script.write_text(textwrap.dedent(text))
    job = Job(argv=[str(script), *map(str, arguments)], folder=str(folder or script.parent))
    return replay_in(sandbox, job, time.monotonic() + 120, threading.Event(), on_progress=lambda place: None)
