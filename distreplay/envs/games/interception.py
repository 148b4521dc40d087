"""Replacing the methods of a user's env, for the callers outside it."""

from collections.abc import Callable
from functools import partial
from typing import Any


def intercept(env: Any, **functions: Callable[..., Any]) -> None:
    """Have each function take the calls of the method that it is named for.

    Calls from within any of them reach the env's own methods, as when its `reset` takes a `step`, or its `step` resets
    it. So do the calls of a deep or pickled copy of the env.
    """
    under_way: list[_Replacement] = []
    for name, function in functions.items():
        setattr(env, name, _Replacement(getattr(env, name), function, under_way))


class _Replacement:
    def __init__(self, method: Callable[..., Any], function: Callable[..., Any], under_way: list) -> None:
        self.__wrapped__ = method  # which gives it the method's signature
        self._function = function
        self._under_way = under_way

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._under_way:
            return self.__wrapped__(*args, **kwargs)
        self._under_way.append(self)
        try:
            return self._function(*args, **kwargs)
        finally:
            self._under_way.pop()

    def __reduce__(self) -> tuple:
        return partial, (self.__wrapped__,)
