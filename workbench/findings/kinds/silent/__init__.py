"""`silent`: a tensor that was saved for backward was changed, PyTorch did not notice, and the gradients are wrong."""

from workbench.findings.kind import Kind, Severity, settled
from workbench.findings.kinds.silent.card import describe
from workbench.findings.kinds.silent.find import find
from workbench.findings.kinds.silent.repairs import strategies
from workbench.findings.shared.changes.repairs import last_resort

KIND = Kind(Severity.WRONG_GRADIENTS, find, describe, strategies, last_resort, standing=settled)
