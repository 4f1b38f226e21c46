"""Rewrites a cell that has `%%gradcheck` into Python, with every line at its own number."""

from IPython.core.inputtransformer2 import cell_magic, leading_empty_lines, leading_indent

from workbench.hosts.cells import find_magic
from workbench.notebook.arguments import asks_for_help


def with_magic_as_call(lines: list[str]) -> list[str]:
    """Swap the magic's line for a call that starts the recording. Other cells stay as they are."""
    magic = find_magic(lines)
    if magic is None:
        return lines
    comments = leading_empty_lines(lines[: magic.position + 1])[:-1]
    body = lines[magic.position + 1 :]
    if asks_for_help(magic.options):
        return ["%gradcheck --help\n"]
    if not "".join(body).strip():
        return [lines[magic.position].lstrip(), *body]  # the real magic says what is missing
    call = f"get_ipython().gradcheck({magic.options!r})\n"
    code = leading_empty_lines(body)
    blank_lines = ["\n"] * (len(body) - len(code))
    # A cell magic has to come first, so one that is stacked under ours is expanded here.
    expanded = cell_magic(leading_indent(code))
    return [*(comment.lstrip(" \t") for comment in comments), call, *blank_lines, *expanded]
