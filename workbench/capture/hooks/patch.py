"""One replaced attribute, which can be put in and taken out any number of times."""

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

Function = Callable[..., Any]


class Method:
    """A stand-in for a method that leaves the original on the class, where others compare it and wrap it."""

    def __init__(self, original: Function, replacement: Function) -> None:
        self._original = original
        self._replacement = replacement

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        return self._original if instance is None else MethodType(self._replacement, instance)


class StepMethod(Method):
    """A scheduler takes `step` from the instance, wraps it and keeps it, so it is given the original too."""

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        if instance is None:
            return self._original
        keeps = "lr_scheduler" in sys._getframe(1).f_code.co_filename
        return MethodType(self._original if keeps else self._replacement, instance)


class Patch:
    def __init__(self, owner: Any, name: str, wrap: Callable[[Function], Any]) -> None:
        self.owner = owner
        self.name = name
        self.original = getattr(owner, name)
        self.replacement = functools.wraps(self.original)(wrap(self.original))
        self._own = vars(owner).get(name)
        """None if the attribute is inherited."""

    def apply(self) -> None:
        if vars(self.owner).get(self.name) is self._own:
            setattr(self.owner, self.name, self.replacement)

    def lift(self) -> None:
        """If somebody has patched over ours it has to stay, and does nothing once the recording is over."""
        if vars(self.owner).get(self.name) is self.replacement:
            if self._own is None:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, self._own)
