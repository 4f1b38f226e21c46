"""One replaced attribute, which can be put in and taken out any number of times."""

import functools
import sys
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any

Function = Callable[..., Any]


class StandIn:
    """Takes a function's place in a class. It passes for that function with those who read `vars`, as `mock` does."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._original(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)

    @property
    def __code__(self) -> CodeType:
        return self._original.__code__


class Method(StandIn):
    """Stands in for a method on instances, and leaves the original on the class, where others compare and wrap it."""

    def __init__(self, original: Function, replacement: Function) -> None:
        super().__init__(original)
        self._replacement = functools.wraps(original)(replacement)

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        return self._original if instance is None else MethodType(self._replacement, instance)


class StepMethod(Method):
    """Gives the original to a scheduler too, which takes `step` from the instance, wraps it and keeps it."""

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        if instance is None:
            return self._original
        is_scheduler = "lr_scheduler" in sys._getframe(1).f_code.co_filename
        return MethodType(self._original if is_scheduler else self._replacement, instance)


class Patch:
    def __init__(self, owner: Any, name: str, wrap: Callable[[Function], Any]) -> None:
        self.owner = owner
        self.name = name
        self.original = getattr(owner, name)
        replacement = wrap(self.original)
        # A wrapper that the program has made of a stand-in has that one's attributes, which must not replace these.
        merged = () if isinstance(replacement, StandIn) else functools.WRAPPER_UPDATES
        self.replacement = functools.update_wrapper(replacement, self.original, updated=merged)
        self._own = vars(owner).get(name)
        """None if the attribute is inherited."""

    def apply(self) -> None:
        """Put the replacement in, unless somebody else has replaced the attribute meanwhile."""
        if vars(self.owner).get(self.name) is self._own:
            setattr(self.owner, self.name, self.replacement)

    def undo(self) -> None:
        """Put the original back. If somebody has patched over ours it has to stay, and does nothing from now on."""
        if vars(self.owner).get(self.name) is self.replacement:
            if self._own is None:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, self._own)
