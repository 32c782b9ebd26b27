"""Hands `capture_content=False` and `redact` down to child processes, through the environment.

A spawned worker configures itself anew, and would otherwise record what its parent keeps out.
"""

import os
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass

from sgl_otel._core.errors import Error
from sgl_otel._core.guard import ignoring

VARIABLE = "SGL_OTEL_PARENT_PRIVACY"
_NO_CONTENT, _REDACT = "no_content", "redact="


class RedactUnavailable(Error):
    pass


@dataclass(frozen=True)
class ParentRedact:
    """The parent's callback, by its `module:name`. If it cannot be had, each text is withheld."""

    name: str

    def __call__(self, text: str) -> str:
        module = self.name.partition(":")[0]
        # Only a worker of `multiprocessing` has its parent's `__main__`, and may import its code.
        workers = sys.modules.get("multiprocessing.process")
        is_worker = workers is not None and workers.parent_process() is not None
        redact: Callable[[str], str] | None = None
        if module and (is_worker or (module != "__main__" and module in sys.modules)):
            with ignoring(ImportError, AttributeError, ValueError):
                redact = pkgutil.resolve_name(self.name)
        if redact is None:
            raise RedactUnavailable(
                "of the parent process cannot be had in this one: define it at a module's top level"
            )
        return redact(text)


@dataclass(frozen=True)
class Privacy:
    capture_content: bool = True
    redact: Callable[[str], str] | None = None

    def encode(self) -> str:
        words = [] if self.capture_content else [_NO_CONTENT]
        return " ".join(words if self.redact is None else [*words, _REDACT + _name(self.redact)])

    @classmethod
    def decode(cls, text: str) -> "Privacy":
        _, has_redact, name = text.partition(_REDACT)
        return cls(not text.startswith(_NO_CONTENT), ParentRedact(name) if has_redact else None)


_own: Privacy | None = None
_parents = Privacy.decode(os.environ.get(VARIABLE, ""))


def parents() -> Privacy:
    return _parents


def hand_down(privacy: Privacy | None) -> None:
    """Set what new child processes inherit. With None, they get what this process did."""
    global _own
    _own = privacy
    if text := (privacy or _parents).encode():
        os.environ[VARIABLE] = text
    else:
        os.environ.pop(VARIABLE, None)


def _name(redact: Callable[[str], str]) -> str:
    """Empty for a lambda, a closure or an object, which a name does not bring back."""
    if isinstance(redact, ParentRedact):
        return redact.name
    module, name = getattr(redact, "__module__", None), getattr(redact, "__name__", "")
    is_named = getattr(sys.modules.get(module or ""), name, None) is redact
    return f"{module}:{name}" if is_named else ""


def _after_fork() -> None:
    global _parents
    _parents = _own or _parents


os.register_at_fork(after_in_child=_after_fork)
