"""Applies an integration's changes to another library, whole or not at all, and undoes them."""

import functools
import importlib
import inspect
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from packaging.specifiers import SpecifierSet

from sgl_otel._core.guard import reraise_interruption, warn_once

_ABSENT = object()


@dataclass(frozen=True)
class Wrap:
    """Route calls of `module.path` through `wrap(original, *args, **kwargs)`."""

    module: str
    path: str
    wrap: Callable[..., Any]


@dataclass(frozen=True)
class Add:
    """Set `module.path` to a value."""

    module: str
    path: str
    value: object


@dataclass(frozen=True)
class Integration:
    name: str
    targets: Sequence[Wrap | Add]
    distribution: str | None = None
    versions: str = ""


@dataclass(frozen=True)
class Status:
    name: str
    applied: bool
    reason: str = ""


@dataclass
class _Patch:
    owner: Any
    name: str
    before: object
    after: object = None
    live: bool = field(default=True, init=False)

    def undo(self) -> None:
        # Someone may have wrapped our wrapper, or kept it. It then stays, and only passes calls on.
        self.live = False
        if vars(self.owner).get(self.name) is not self.after:
            return
        if self.before is _ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.before)


_patches: dict[str, list[_Patch]] = {}
_statuses: dict[str, Status] = {}
_lock = threading.RLock()


def apply(integration: Integration) -> bool:
    """Apply an integration once. If it cannot be applied, warn and change nothing."""
    name = integration.name
    made: list[_Patch] = []
    try:
        _check_version(integration)
        # Importing can run a hook that comes back here, so it happens outside the lock.
        owners = [_owner(target) for target in integration.targets]
        with _lock:
            if name not in _patches:
                for owner, target in zip(owners, integration.targets, strict=True):
                    made.append(_patch(owner, target))
                _patches[name] = made
                _statuses[name] = Status(name, applied=True)
    except BaseException as error:
        for patch in reversed(made):
            patch.undo()
        reraise_interruption(error)
        skip(name, str(error))
        return False
    return True


def skip(name: str, reason: str) -> None:
    _statuses[name] = Status(name, applied=False, reason=reason)
    warn_once(f"integration {name}", f"{name} is not traced: {reason}")


def undo(name: str) -> None:
    with _lock:
        for patch in reversed(_patches.pop(name, [])):
            patch.undo()
        _statuses.pop(name, None)


def statuses() -> list[Status]:
    return list(_statuses.values())


def _check_version(integration: Integration) -> None:
    if integration.distribution is None or not integration.versions:
        return
    try:
        version = metadata.version(integration.distribution)
    except metadata.PackageNotFoundError:
        return  # A source tree on the path: the targets themselves are the check.
    if not SpecifierSet(integration.versions).contains(version, prereleases=True):
        raise LookupError(
            f"{integration.distribution} {version} is outside the supported {integration.versions}"
        )


def _owner(target: Wrap | Add) -> Any:
    *parents, name = target.path.split(".")
    try:
        owner = functools.reduce(getattr, parents, importlib.import_module(target.module))
        if isinstance(target, Wrap):
            getattr(owner, name)
    except AttributeError:
        raise LookupError(f"this version has no {target.module}.{target.path}") from None
    return owner


def _patch(owner: Any, target: Wrap | Add) -> _Patch:
    name = target.path.rpartition(".")[2]
    patch = _Patch(owner, name, before=vars(owner).get(name, _ABSENT))
    if isinstance(target, Add):
        patch.after = target.value
    elif type(declared := inspect.getattr_static(owner, name, None)) in (classmethod, staticmethod):
        patch.after = type(declared)(_wrapper(declared.__func__, target.wrap, patch))
    else:
        patch.after = _wrapper(getattr(owner, name), target.wrap, patch)
    setattr(owner, name, patch.after)
    return patch


def _wrapper(
    original: Callable[..., Any], wrap: Callable[..., Any], patch: _Patch
) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrap(original, *args, **kwargs) if patch.live else original(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        if patch.live:
            return await wrap(original, *args, **kwargs)
        return await original(*args, **kwargs)

    wrapper = call_async if inspect.iscoroutinefunction(wrap) else call
    return functools.update_wrapper(
        wrapper, original, updated=() if inspect.isclass(original) else ("__dict__",)
    )
