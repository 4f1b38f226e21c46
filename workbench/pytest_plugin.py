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
        from workbench.watcher import require_torch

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
        from workbench.render.text import as_text
        from workbench.watcher import Watcher

        watcher = Watcher(Options())
        watcher.start(sys._getframe(1).f_code, vars(getattr(item, "module", None) or sys.modules[__name__]))
        try:
            result = yield
        except BaseException as error:
            explanation = watcher.stop(error)
            if explanation is None:
                item.add_report_section("call", "autograd", watcher.failure)
            elif explanation.faults:
                item.add_report_section("call", "autograd", as_text(explanation.answer))
            raise
        explanation = watcher.stop(None)
        if self._strict and explanation and any(fault.kind == "silent" for fault in explanation.faults):
            pytest.fail(as_text(explanation.answer), pytrace=False)
        return result
