"""Taps the inputs and outputs of modules by their path, with no edit to the model."""

from __future__ import annotations

import difflib
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from sgl_otel._core.errors import SettingError
from sgl_otel._core.guard import warn_once
from sgl_otel.dumps.fingerprint import find_blocks
from sgl_otel.graph.options import within
from sgl_otel.graph.step import recorder
from sgl_otel.graph.taps import op
from sgl_otel.graph.taps.module_paths import PlacedModule, find_modules, match_path
from sgl_otel.graph.taps.tokens import follow_tokens
from sgl_otel.graph.taps.unpack import tap_inputs, tap_output

_ABSENT = object()


@dataclass(frozen=True)
class _Target:
    """One path of a watched module, and the keys that its taps get."""

    path: str
    prefix: str
    layer: int | None
    only_first: bool = False
    """Tap only the first tensor of its result, as `output`."""

    @property
    def key_prefix(self) -> str:
        return self.prefix if self.layer is None else f"layers.{self.layer}.{self.prefix}"

    def before(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if recorder.current is not None:
            tap_inputs(f"{self.prefix}input", args, kwargs, self.layer)

    def after(self, _: object, args: object, output: object) -> None:
        if recorder.current is not None:
            tap_output(f"{self.prefix}output", output, self.layer, self.only_first)

    def owns(self, name: str, layer: int | None) -> bool:
        rest = name.removeprefix(self.prefix).partition(".")[0]
        return layer == self.layer and name.startswith(self.prefix) and rest in ("input", "output")


class _Running(threading.local):
    caller: str | None = None
    """The path of the layer that is running, if it holds a watched module that is shared."""


_running = _Running()


@dataclass(frozen=True)
class _Caller:
    """Hooks on a layer, which tell shared modules who is calling."""

    path: str

    def before(self, *_: object) -> None:
        _running.caller = self.path

    def after(self, *_: object) -> None:
        _running.caller = None


@dataclass(frozen=True)
class _Shared:
    """Hooks on a module that several layers hold, as SGLang's do one `rotary_emb`."""

    by_caller: dict[str, _Target | None]
    """None for a layer in which the module is not watched."""
    default: _Target

    def before(self, module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (target := self.by_caller.get(_running.caller or "", self.default)) is not None:
            target.before(module, args, kwargs)

    def after(self, module: object, args: object, output: object) -> None:
        if (target := self.by_caller.get(_running.caller or "", self.default)) is not None:
            target.after(module, args, output)


class Watch:
    """The taps that one call of `watch` added. As a context manager, it removes them on exit."""

    def __init__(self, targets: list[_Target], undo: ExitStack) -> None:
        self._targets, self._undo = targets, undo

    @property
    def paths(self) -> list[str]:
        """The modules that are watched."""
        return [target.path for target in self._targets]

    @property
    def silent(self) -> list[str]:
        """The watched modules, in selected layers, none of whose taps has fired."""
        return _silent(self._targets)

    def remove(self) -> None:
        """Leave the model as it was. Graphs that were captured meanwhile keep their taps."""
        if recorder.current is not None:
            _warn_of_silent(self._targets)
        _set_active([targets for targets in _active if targets is not self._targets])
        self._undo.close()

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


_active: list[list[_Target]] = []
"""The targets of each watch. The watch itself would keep its model alive."""


def watch(model: object, *patterns: str, inputs: bool = True, outputs: bool = True) -> Watch:
    """Tap every module whose path matches a pattern. Call it before capturing or compiling.

    In a pattern, `*` stays within one part of the path and `**` spans any number of parts.
    `model.layers.3.mlp` gives the keys `layers.3.mlp.input` and `layers.3.mlp.output`.
    With no pattern, it taps the outputs of each layer's attention and MLP, of the embedding and of
    the final norm.
    """
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise SettingError("watch takes the model, then patterns such as 'model.layers.*'")
    if not (inputs or outputs):
        raise SettingError("watch would tap nothing: leave inputs or outputs on")
    modules = list(find_modules(model))
    blocks = find_blocks((found.paths[0], found.module) for found in modules)
    chosen: dict[str, None] = {}
    if not patterns:
        if not blocks:
            raise SettingError("the model has no numbered layers: give patterns such as 'blocks.*'")
        chosen, inputs, outputs = dict.fromkeys(block.path for block in blocks), False, True
    for pattern in patterns:
        hits = [m for m in modules if any(match_path(pattern.strip(), p) for p in m.paths)]
        if not hits:
            raise SettingError(_no_match(pattern, modules))
        chosen |= dict.fromkeys(found.paths[0] for found in hits)
    targets = list(_targets(list(chosen), only_first=not patterns))
    with ExitStack() as undo:
        for module, hooks in _hooks(modules, targets):
            is_caller = isinstance(hooks, _Caller)
            _attach(undo, module, hooks, inputs or is_caller, outputs or is_caller)
        follow_tokens(undo, model)
        op.fired -= {tap for tap in list(op.fired) if any(t.owns(*tap) for t in targets)}
        roles = {block.path: block.role for block in blocks}
        for target in targets:
            if role := roles.get(target.path):
                for name in ("output", "output.0"):
                    recorder.roles[target.prefix + name, target.layer] = role
        _set_active([*_active, targets])
        return Watch(targets, undo.pop_all())


def is_watched(model: torch.nn.Module) -> bool:
    """Whether any part of it has our hooks. They outlast `configure()`, and a copy has them too."""
    return any(
        isinstance(getattr(hook, "__self__", None), _Target | _Shared)
        for module in model.modules()
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    )


def report_silent() -> None:
    for targets in _active:
        _warn_of_silent(targets)
    _set_active([])


def _silent(targets: list[_Target]) -> list[str]:
    layers = None if recorder.current is None else recorder.current.options.layers
    fired = list(op.fired)
    return [
        target.path
        for target in targets
        if (target.layer is None or within(layers, target.layer))
        and not any(target.owns(*tap) for tap in fired)
    ]


def _warn_of_silent(targets: list[_Target]) -> None:
    if silent := _silent(targets):
        listed = ", ".join(map(repr, silent[:5])) + (", ..." if len(silent) > 5 else "")
        warn_once(
            f"silent {listed}",
            f"{len(silent)} watched modules never fired ({listed}): they were not called, not "
            "selected, or watched only after their graph was captured or compiled",
        )


def _set_active(watches: list[list[_Target]]) -> None:
    _active[:] = watches
    recorder.watched = {t.key_prefix: t.path for targets in watches for t in targets}


def _targets(paths: list[str], only_first: bool) -> Iterator[_Target]:
    """The first number in a path is its layer, and what follows it is the name."""
    splits = []
    for path in paths:
        parts = path.split(".") if path else []
        at = next((at for at, part in enumerate(parts) if part.isdecimal()), None)
        splits.append((parts, at))
    stacks = {tuple(parts[:at]) for parts, at in splits if at is not None}
    for path, (parts, at) in zip(paths, splits, strict=True):
        # An encoder's and a decoder's layer 0 need what precedes the number to be told apart.
        kept = parts if at is None else parts[: at * (len(stacks) > 1)] + parts[at + 1 :]
        layer = None if at is None else int(parts[at])
        yield _Target(path, "".join(f"{part}." for part in kept), layer, only_first)


def _hooks(
    modules: list[PlacedModule], targets: list[_Target]
) -> Iterator[tuple[PlacedModule, _Target | _Shared | _Caller]]:
    """The hooks that each module needs."""
    by_path = {target.path: target for target in targets}
    by_module: dict[int, list[PlacedModule]] = defaultdict(list)
    for found in modules:
        by_module[id(found.module)].append(found)
    callers: dict[str, PlacedModule] = {}
    for places in by_module.values():
        if not (watched := [by_path[p.paths[0]] for p in places if p.paths[0] in by_path]):
            continue
        if len(places) == 1:
            yield places[0], watched[0]
            continue
        names = {target.path.rpartition(".")[2] for target in watched}
        by_caller: dict[str, _Target | None] = {}
        for place in places:
            path, caller = place.paths[0], ""
            if place.layer is not None:
                layer = next(found for found in by_module[id(place.layer)] if found.layer is None)
                caller = layer.paths[0]
                callers[caller] = layer
            # A layer that holds it under another name only borrows it, for a fused kernel.
            if path in by_path or (caller and path.rpartition(".")[2] in names):
                by_caller[caller] = by_path.get(path)
        yield places[0], _Shared(by_caller, watched[0])
    for path, layer in callers.items():
        yield layer, _Caller(path)


def _attach(
    undo: ExitStack,
    found: PlacedModule,
    target: _Target | _Shared | _Caller,
    inputs: bool,
    outputs: bool,
) -> None:
    module: Any = found.module
    if isinstance(module, torch.nn.Module):
        if inputs:
            undo.enter_context(module.register_forward_pre_hook(target.before, with_kwargs=True))
        if outputs:
            undo.enter_context(module.register_forward_hook(target.after))
        return
    if not hasattr(module, "__dict__"):
        raise SettingError(f"{found.paths[0]} has __slots__: call capture_tensor in its forward")
    original, own = module.forward, vars(module).get("forward", _ABSENT)
    live = [True]

    def forward(*args: Any, **kwargs: Any) -> Any:
        if inputs and live:
            target.before(module, args, kwargs)
        output = original(*args, **kwargs)
        if outputs and live:
            target.after(module, args, output)
        return output

    @undo.callback
    def restore() -> None:
        live.clear()  # a wrapper that someone put around ours stays, and ours only passes calls on
        if vars(module).get("forward") is forward:
            del vars(module)["forward"]
            if own is not _ABSENT:
                vars(module)["forward"] = own

    vars(module)["forward"] = forward


def _no_match(pattern: str, modules: list[PlacedModule]) -> str:
    paths = [found.paths[0] for found in modules if found.paths[0]]
    near = difflib.get_close_matches(pattern, paths, n=3, cutoff=0.3) or paths[:3]
    advice = f"try one such as {', '.join(near)}" if near else "it holds none with a forward method"
    return f"no module of the model matches {pattern!r}: {advice}"
