"""`pytest --explain-autograd`. Pytest loads this in every run, so it imports nothing of the workbench until asked."""

import sys
from collections.abc import Generator

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("autograd-workbench")
    group.addoption("--explain-autograd", action="store_true", help="explain autograd's errors in failing tests")
    group.addoption(
        "--fail-on-silent-autograd",
        action="store_true",
        help="as --explain-autograd, and fail a test whose gradients were computed from changed tensors",
    )


def pytest_configure(config: pytest.Config) -> None:
    strict = config.getoption("fail_on_silent_autograd")
    if strict or config.getoption("explain_autograd"):
        from workbench.errors import WorkbenchError
        from workbench.recording import require_torch

        try:
            require_torch()
        except WorkbenchError as error:
            raise pytest.UsageError(str(error)) from None
        config.pluginmanager.register(_Explainer(strict))


class _Explainer:
    def __init__(self, strict: bool) -> None:
        self._strict = strict

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        from workbench.options import Options
        from workbench.recording import Recording

        recording = Recording(Options())
        caller = sys._getframe(1).f_code
        recording._start(caller, vars(getattr(item, "module", None) or sys.modules[__name__]))
        try:
            result = yield
        except BaseException as error:
            recording._stop(error)
            if recording._report is None or recording.report.findings:
                item.add_report_section("call", "autograd", str(recording._report or recording._failure))
            raise
        recording._stop(None)
        if (
            self._strict
            and recording._report
            and any(finding.kind == "silent" for finding in recording.report.findings)
        ):
            pytest.fail(str(recording.report), pytrace=False)
        return result
