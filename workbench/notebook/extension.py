"""Hooks `%%gradcheck` into the shell.

A magic that ran its cell itself would cost the cell its traceback, top-level `await` and `%debug`. So an input
transformer swaps the magic's line for a call that starts the recording, IPython runs the cell as it runs any other, and
`post_run_cell` ends the recording. The real magic serves for help, for errors, and for `run_cell_magic`.
"""

import argparse
import re
import sys
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.inputtransformer2 import cell_magic, leading_empty_lines, leading_indent

from workbench.errors import WorkbenchError
from workbench.notebook.arguments import PARSER, parse

if TYPE_CHECKING:
    from workbench.notebook.check import Check

_MAGIC = re.compile(r"%%gradcheck(?:\s+(.*?))?\s*")


class Extension:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._always: argparse.Namespace | None = None
        self._check: Check | None = None
        self._recorder: Any = None
        self._cells: list[Any] = []
        """The cells that are running: more than one if a cell runs another, as `%%capture` does."""
        self._checked_at = 0

    def load(self) -> None:
        def gradcheck(line: str, cell: str | None = None) -> None:
            self._magic(line, cell)

        gradcheck.__doc__ = PARSER.format_help()
        self._shell.gradcheck = self
        self._shell.register_magic_function(gradcheck, "line_cell")
        self._shell.input_transformers_cleanup.append(self._transform)
        self._shell.events.register("pre_run_cell", self._before_cell)
        self._shell.events.register("post_run_cell", self._after_cell)

    def unload(self) -> None:
        self._finish(None)
        del self._shell.gradcheck
        for kind in ("line", "cell"):
            self._shell.magics_manager.magics[kind].pop("gradcheck", None)
        vars(self._shell.magics_manager.user_magics).pop("gradcheck", None)
        self._shell.input_transformers_cleanup.remove(self._transform)
        self._shell.events.unregister("pre_run_cell", self._before_cell)
        self._shell.events.unregister("post_run_cell", self._after_cell)

    def __call__(self, line: str) -> None:
        """What the magic's line has become."""
        if self._check and self._check.quiet:
            self._finish(None)
        if self._check is None:
            self._start(_parse(line), quiet=False)

    def _transform(self, lines: list[str]) -> list[str]:
        found = lines and _MAGIC.fullmatch(lines[0])
        body = "".join(lines[1:])
        if not found or not body.strip():
            return lines
        # A cell magic has to come first, so one that is stacked under ours is expanded here.
        blank = len(lines) - 1 - len(rest := leading_empty_lines(lines[1:]))
        return [f"get_ipython().gradcheck({found[1] or ''!r})\n", *"\n" * blank, *cell_magic(leading_indent(rest))]

    def _magic(self, line: str, cell: str | None) -> None:
        if cell is not None:
            if not cell.strip():
                raise UsageError("%%gradcheck needs some code to run below it.")
            _parse(line)
            self._shell.run_cell(f"%%gradcheck {line}\n{cell}").raise_error()
            return
        switch, _, rest = line.strip().partition(" ")
        if switch not in ("on", "off"):
            raise UsageError("Use `%gradcheck on` or `%gradcheck off`, or %%gradcheck as the first line of a cell.")
        self._always = _parse(rest) if switch == "on" else None
        if self._check is None and self._always and self._cells:
            self._start(self._always, quiet=True)
        elif self._check and self._check.quiet and not self._always:
            self._finish(None)
            self._recorder = None

    def _before_cell(self, info: Any) -> None:
        self._cells.append(info)
        if self._always and self._check is None and not info.raw_cell.lstrip().startswith("%%gradcheck"):
            self._start(self._always, quiet=True)

    def _after_cell(self, result: Any) -> None:
        info = result and result.info
        if info is not None and not any(info is running for running in self._cells):
            return  # an empty cell, or the one that loaded the extension
        depth = next((index for index, running in enumerate(self._cells) if running is info), 0)
        del self._cells[depth:]
        if self._check and depth < max(self._checked_at, 1):
            self._finish(result.error_in_exec or result.error_before_exec if result else KeyboardInterrupt())
        elif result and result.error_before_exec and info.raw_cell.lstrip().startswith("%%gradcheck"):
            self._did_not_run(info.raw_cell.lstrip().partition("\n")[0])

    def _did_not_run(self, magic: str) -> None:
        """After a syntax error, so that files from an earlier run are not taken for this one's."""
        print("%%gradcheck: the cell did not run, so nothing was checked.", file=sys.stderr)
        try:
            self._start(parse(magic.removeprefix("%%gradcheck")), quiet=True)
        except WorkbenchError as error:
            print(f"%%gradcheck: {error}", file=sys.stderr)
        self._finish(SyntaxError(), clear=True)

    def _start(self, arguments: argparse.Namespace, quiet: bool) -> None:
        from workbench.notebook.check import Check

        self._checked_at = len(self._cells)
        self._check = Check(self._shell, arguments, self._recorder, quiet, self._cells[-1] if self._cells else None)

    def _finish(self, error: BaseException | None, clear: bool = False) -> None:
        check, self._check = self._check, None
        if check:
            self._recorder = check.finish(error, clear)


def _parse(line: str) -> argparse.Namespace:
    try:
        return parse(line)
    except WorkbenchError as error:
        raise UsageError(f"%%gradcheck: {error}") from None
