"""The IPython extension. Loading it imports neither torch nor any widget."""

from typing import Any

from workbench.notebook.extension import Extension


def load_ipython_extension(shell: Any) -> None:
    if not isinstance(getattr(shell, "gradcheck", None), Extension):
        Extension(shell).load()


def unload_ipython_extension(shell: Any) -> None:
    if extension := getattr(shell, "gradcheck", None):
        extension.unload()
