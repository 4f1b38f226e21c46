import contextlib

import pytest
import torch

from workbench.replay import proposal
from workbench.replay.sandbox import probe
from workbench.replay.sandbox.process import Sandbox

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def _shared_sandbox():
    with Sandbox.create(probe.best_confinement(allows_network=False)) as sandbox:
        yield sandbox


@pytest.fixture
def warm_sandbox(_shared_sandbox, monkeypatch):
    """Has all replays run in one sandbox, so that torch is imported once for them."""
    monkeypatch.setattr(proposal, "best_confinement", lambda allows_network: _shared_sandbox.confinement)
    monkeypatch.setattr(Sandbox, "create", lambda confinement: contextlib.nullcontext(_shared_sandbox))
    if not _shared_sandbox.confinement.has_namespaces:
        monkeypatch.setattr(proposal.Proposal, "needs_consent", False)
