"""Declares a plugin's hooks beside the functions that they call."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

from sgl_otel._core.guard import contained
from sgl_otel._core.patcher import Add, Wrap

Original = Callable[..., Any]
_Hook = TypeVar("_Hook", bound=Callable[..., Any])


class Hooks(list[Wrap | Add]):
    """Targets for the patcher. Each method is a decorator, which adds a hook on `module.path`.

    A hook takes the arguments of the engine's method. Its faults are contained, except in `wrap`.
    """

    def before(self, module: str, path: str) -> Callable[[_Hook], _Hook]:
        return self._adding(module, path, _before)

    def after(self, module: str, path: str) -> Callable[[_Hook], _Hook]:
        """The hook takes the method's result first. It is not called if the method raises."""
        return self._adding(module, path, _after)

    def around(self, module: str, path: str) -> Callable[[_Hook], _Hook]:
        """The hook returns a context manager for the method to run in, or None."""
        return self._adding(module, path, _around)

    def wrap(self, module: str, path: str) -> Callable[[_Hook], _Hook]:
        """The hook takes the method itself first, and must call it."""
        return self._adding(module, path, lambda hook: hook)

    def _adding(
        self, module: str, path: str, as_wrap: Callable[[Original], Original]
    ) -> Callable[[_Hook], _Hook]:
        def add(hook: _Hook) -> _Hook:
            self.append(Wrap(module, path, as_wrap(hook)))
            return hook

        return add


def _before(hook: Original) -> Original:
    hook = contained(hook)

    def wrap(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        hook(*args, **kwargs)
        return original(*args, **kwargs)

    return wrap


def _after(hook: Original) -> Original:
    hook = contained(hook)

    def wrap(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        hook(result, *args, **kwargs)
        return result

    return wrap


def _around(hook: Original) -> Original:
    hook = contained(hook)

    def wrap(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        with hook(*args, **kwargs) or nullcontext():
            return original(*args, **kwargs)

    return wrap
