"""Keeps what was worked out about a piece of source, since each of a thousand findings may ask the same question."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

Subject = TypeVar("Subject")
Result = TypeVar("Result")


def remembered(function: Callable[[Subject], Result]) -> Callable[[Subject], Result]:
    """Have a function run once for each argument. Callers share the result, and must not change it.

    The result is kept on the argument, and so dies with it. `functools.cache` would keep every tree for good, and a weak
    dictionary has callbacks in Python, in which an interrupt is lost.
    """
    key = f"{function.__module__}.{function.__qualname__}"

    @wraps(function)
    def once(subject: Subject) -> Result:
        known = vars(subject)
        if key not in known:
            known[key] = function(subject)
        return known[key]

    return once
