import contextlib

import pytest

from workbench.replay.sandbox.process import Sandbox


@pytest.fixture(scope="session")
def _sandbox():
    with Sandbox.create() as sandbox:
        yield sandbox


@pytest.fixture
def warm_sandbox(_sandbox, monkeypatch):
    """Has all trials run in one sandbox, so that torch is imported once for them."""
    monkeypatch.setattr(Sandbox, "create", lambda: contextlib.nullcontext(_sandbox))
