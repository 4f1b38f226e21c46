"""Recognises autograd's errors. This imports no torch, so that it can be asked about any error at no cost."""

from collections.abc import Iterator

from workbench.trace.records import FailureReason

# The errors are only told apart by these phrases, which have outlived many releases. Nothing is read out of them.
STALE_ERROR = "modified by an inplace operation"
FREED_ERROR = "backward through the graph a second time"
REFUSED_ERRORS = ("in-place operation", "modified inplace", "Inplace update to inference tensor")
_FAILURES: dict[str, FailureReason] = {
    "of tensors does not require grad": "no_graph",
    "not have been used in the graph": "unused_input",
    "Expected to have finished reduction": "unreduced",
    "Recomputed values for the following tensors": "recomputed",
    "A different number of tensors was saved": "recomputed",
    "Inference tensors cannot be saved for backward": "inference",
}
_OUT_OF_MEMORY = ("DefaultCPUAllocator", "out of memory")


def conflict_kind(error: BaseException | None) -> str:
    """Return "stale" or "freed" for the two errors that a backward raises about a saved tensor, and '' for others."""
    message = str(error) if isinstance(error, RuntimeError) else ""
    if STALE_ERROR in message:
        return "stale"
    if FREED_ERROR in message:
        return "freed"
    return ""


def is_refused_write(error: BaseException | None) -> bool:
    """Return whether the error is autograd's refusal of an in-place write."""
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in REFUSED_ERRORS)


def failure_reason(error: BaseException | None) -> FailureReason | None:
    """Return which of autograd's errors this is, if it is one that is not about a write or a freed graph."""
    message = str(error) if isinstance(error, RuntimeError) else ""
    return next((reason for phrase, reason in _FAILURES.items() if phrase in message), None)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether an allocation has failed. Only CUDA's failures have a class of their own."""
    is_torchs = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _OUT_OF_MEMORY)
    return is_torchs or isinstance(error, MemoryError)


def kind_of(error: BaseException | None) -> str:
    """Return "stale", "freed" or "refused" for one of autograd's errors, and '' for others."""
    if kind := conflict_kind(error):
        return kind
    return "refused" if is_refused_write(error) else ""


def autograd_error_behind(error: BaseException) -> BaseException | None:
    """Return the error itself if it is autograd's, or else the one of autograd's from which it was raised."""
    found = None
    for candidate in with_causes(error):
        # A wrapper may quote the message, but only the original has the backward in its traceback.
        if kind_of(candidate) and (found is None or str(candidate) in str(found)):
            found = candidate
    return found


def with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, the error that led to it, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__context__ if error.__cause__ is None else error.__cause__
