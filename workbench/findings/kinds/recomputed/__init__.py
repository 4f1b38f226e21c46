"""`recomputed`: a checkpointed function does something else when it is run again."""

from workbench.findings.kind import Kind, Severity
from workbench.findings.kinds.recomputed.card import describe
from workbench.findings.kinds.recomputed.find import find

KIND = Kind(Severity.ERROR, find, describe)
