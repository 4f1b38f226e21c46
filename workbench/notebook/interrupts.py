"""Lets an interrupt that lands in our code around a cell act as if it had landed in the cell."""

import ast
import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Have an interrupt that comes during this block take effect at its end, so that the block is never half done."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    arrivals: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda number, frame: arrivals.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrivals:
            handler(signal.SIGINT, arrivals.pop())


class InterruptedCell(ast.NodeTransformer):
    """Passes an interrupt on to a cell that has not begun. IPython drops one from `pre_run_cell`, and runs the cell."""

    def visit(self, node: ast.AST) -> ast.Module:
        return ast.parse("raise KeyboardInterrupt")
