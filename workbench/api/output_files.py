"""The files that `--save`, `--json`, `--html` and `--patch` ask for.

It is easy to take one of these options for a switch, and then the next word, which is often the user's script, becomes
the name of the output. So an output replaces nothing but an earlier output of its own format.
"""

import argparse
import json
import os
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import msgspec

from workbench.errors import WorkbenchError
from workbench.files import check_writable, explaining_failure, is_stream
from workbench.repair import patch
from workbench.trace import file

_HEAD_BYTES = 1024


class Format(StrEnum):
    """A format, by the name of its option. The trace is written first, since the others can be made from it."""

    TRACE = "save"
    JSON = "json"
    HTML = "html"
    PATCH = "patch"


_DESCRIPTIONS = {
    Format.TRACE: "a trace",
    Format.JSON: "a JSON report",
    Format.HTML: "an HTML report",
    Format.PATCH: "a patch",
}
_SUFFIXES = {Format.TRACE: ".trace", Format.JSON: ".json", Format.HTML: ".html"}


class OutputFile(NamedTuple):
    format: Format
    path: Path


class _JsonReport(msgspec.Struct):
    """The fields by which a JSON file is known as a report."""

    findings: list[object]
    summary: str
    notes: list[str]
    errors: list[str]


def requested_files(arguments: argparse.Namespace) -> list[OutputFile]:
    """Return the files that the options name, or raise if one of them cannot or must not be written."""
    outputs = []
    for output_format in Format:
        name = getattr(arguments, output_format, None)
        if name:
            expanded = os.path.expanduser(name)  # noqa: PTH111 (pathlib's raises for an unknown user)
            outputs.append(OutputFile(output_format, Path(expanded).absolute()))  # the program may change its folder
    check_files(outputs)
    return outputs


def check_files(outputs: Sequence[OutputFile]) -> None:
    """Raise if an output cannot be written, or would replace a file of the user's or another of the outputs."""
    formats: dict[Path, Format] = {}
    for output in outputs:
        check_file(output)
        if is_stream(output.path):
            continue
        first = formats.setdefault(output.path.resolve(), output.format)
        if first != output.format:
            raise WorkbenchError(f"--{first} and --{output.format} both name {output.path}. Give each its own file.")


def checked_path(name: str | os.PathLike[str], output_format: Format) -> Path:
    """Return the path that a method of `Report` was given, or raise if it holds a file of another kind.

    A name in a call is no slip of the command line, and a refusal would come only after the run. So here a file whose
    suffix is that of the format is replaced, whoever wrote it.
    """
    path = Path(name)
    if path.suffix != _SUFFIXES[output_format]:
        check_file(OutputFile(output_format, path))
    return path


def check_file(output: OutputFile) -> None:
    """Raise if an output cannot be written, or would replace a file of the user's."""
    check_writable(output.path)
    with explaining_failure("write", output.path):
        if output.path.is_file() and not _may_replace(output):
            raise WorkbenchError(
                f"Will not replace {output.path}, which is not {_DESCRIPTIONS[output.format]} of autograd-workbench. "
                "Give the output a name of its own, or remove that file."
            )


def _may_replace(output: OutputFile) -> bool:
    with output.path.open("rb") as existing:
        head = existing.read(_HEAD_BYTES)
    if not head:
        return output.path.suffix != ".py"  # an empty file is a placeholder, as from mktemp, unless it is a module
    match output.format:
        case Format.TRACE:
            return head.startswith(file.SIGNATURE)
        case Format.JSON:
            return head.startswith(b"{") and _is_json_report(output.path)
        case Format.HTML:
            return head.startswith(b"<!doctype html>") and b"<title>autograd-workbench</title>" in head
        case Format.PATCH:
            return head.startswith(patch.SIGNATURE)


def _is_json_report(path: Path) -> bool:
    text = path.read_text(encoding="utf-8", errors="replace")
    try:
        msgspec.convert(json.loads(text), _JsonReport)
    except (ValueError, msgspec.ValidationError, RecursionError):
        return False
    return True
