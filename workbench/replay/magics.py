"""The lines of IPython's own syntax that a replay leaves out: they need a front end, or install what is there already."""

import re

_SKIPPED = re.compile(
    r"^(?P<indent>[ \t]*)"
    r"(?:%%?gradcheck|%(?:re)?load_ext\s+(?:workbench|autoreload|tensorboard)"
    r"|%(?:matplotlib|autoreload|aimport|tensorboard)|[%!](?:\S+ -m |uv )?(?:pip3?|conda|mamba))\b"
    r"(?:.*\\\n)*.*",
    re.MULTILINE,
)
_COMMENT_ABOVE_CELL_MAGIC = re.compile(r"\A#.*\n(?=%%)")


def without_skipped_magics(text: str) -> str:
    """Turn them into comments, so that the lines keep their numbers. A cell magic has to come first, though."""
    commented = _SKIPPED.sub(_as_comment, text)
    return _COMMENT_ABOVE_CELL_MAGIC.sub("", commented)


def _as_comment(magic: re.Match[str]) -> str:
    placeholder = f"{magic['indent']}pass  " if magic["indent"] else ""  # it may be all that a block has
    return f"{placeholder}# " + magic[0].lstrip().replace("\n", "\n# ")


def does_nothing_in_a_replay(text: str) -> bool:
    lines = [line.strip() for line in without_skipped_magics(text).splitlines()]
    return all(not line or line.startswith("#") for line in lines)
