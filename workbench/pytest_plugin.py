"""`pytest --explain-autograd`. Pytest loads this in every run, so it imports nothing of the workbench until asked.

Nothing makes pip upgrade pytest or pluggy for it, so it uses only what old releases have too, such as `hookwrapper`.
"""

import sys
import traceback
import warnings
from collections.abc import Generator
from types import CodeType
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from workbench.api.watcher import Watcher


def pytest_addoption(parser: "pytest.Parser") -> None:
    group = parser.getgroup("autograd-workbench")
    group.addoption("--explain-autograd", action="store_true", help="explain autograd's errors in failing tests")
    group.addoption(
        "--fail-on-silent-autograd",
        action="store_true",
        help="as --explain-autograd, and fail a test whose gradients were computed from changed tensors",
    )


def pytest_configure(config: "pytest.Config") -> None:
    strict = config.getoption("fail_on_silent_autograd")
    if strict or config.getoption("explain_autograd"):
        from workbench.api.watcher import require_torch
        from workbench.errors import WorkbenchError

        try:
            require_torch()
        except WorkbenchError as error:
            raise pytest.UsageError(str(error)) from None
        config.pluginmanager.register(_Plugin(strict))


class _Plugin:
    def __init__(self, strict: bool) -> None:
        self._strict = strict

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, None]:
        from workbench.api.watcher import Watcher
        from workbench.options import Options

        watcher = Watcher(Options())
        watcher.start(_caller_of_hooks(), vars(getattr(item, "module", None) or sys.modules[__name__]))
        outcome = yield
        # Without an error, a unittest case may have failed all the same: pytest stores its error instead of raising it.
        error = outcome.excinfo[1] if outcome.excinfo else None
        kinds = _explain(item, watcher, error)
        if self._strict and error is None and "silent" in kinds:
            _fail(outcome, "Gradients were computed from a tensor that had changed.")


def _caller_of_hooks() -> CodeType | None:
    """Return the function of pluggy that calls each hook, and so the test."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((code for code in codes if code.co_name == "_multicall"), None)


def _fail(outcome: Any, message: str) -> None:
    failure = pytest.fail.Exception(message, pytrace=False)
    if not hasattr(outcome, "force_exception"):  # before pluggy 1.1, a wrapper could only raise
        raise failure
    outcome.force_exception(failure)


def _explain(item: pytest.Item, watcher: "Watcher", error: BaseException | None) -> set[str]:
    """Add the findings to the test's report. Returns their kinds."""
    from workbench.report.text import as_text

    explanation = watcher.stop(error)
    for failure in explanation.answer.errors if explanation else [watcher.failure]:
        # Recorded, and not issued: under `-W error` a fault of ours would fail the test.
        warning = warnings.WarningMessage(pytest.PytestWarning(failure), pytest.PytestWarning, str(item.path), 0)
        details = {"warning_message": warning, "when": "runtest", "nodeid": item.nodeid, "location": None}
        item.ihook.pytest_warning_recorded.call_historic(kwargs=details)
    if not explanation or not explanation.answer.diagnoses:
        return set()
    item.add_report_section("call", "autograd", as_text(explanation.answer))
    return {diagnosis.kind for diagnosis in explanation.answer.diagnoses}
