"""The lines of IPython's own syntax that a replay leaves out: they need a front end, or install what is there already."""

import re

_SKIPPED = re.compile(
    r"^(?=%%?gradcheck\b|%(?:re)?load_ext\s+(?:workbench|autoreload|tensorboard)\b"
    r"|%(?:matplotlib|autoreload|aimport|tensorboard)\b|[%!](?:pip|conda)\b)",
    re.MULTILINE,
)
_COMMENT_ABOVE_CELL_MAGIC = re.compile(r"\A#.*\n(?=%%)")


def without_skipped_magics(text: str) -> str:
    """Turn them into comments, so that the lines keep their numbers. A cell magic has to come first, though."""
    commented = _SKIPPED.sub("# ", text)
    return _COMMENT_ABOVE_CELL_MAGIC.sub("", commented)


def does_nothing_in_a_replay(text: str) -> bool:
    lines = [line.strip() for line in without_skipped_magics(text).splitlines()]
    return all(not line or line.startswith("#") for line in lines)
