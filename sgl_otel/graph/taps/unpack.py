"""Taps the tensors inside a module's arguments and result."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from sgl_otel._core.guard import warn_once
from sgl_otel.graph.taps.op import capture_tensor

_DEPTH = 4
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)


def tap_inputs(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], layer: int | None) -> None:
    """Objects are not opened: as an argument, one is the engine's batch or its cache."""
    leaves = _leaves(name, args[0] if len(args) == 1 else args, False)
    _tap(leaves + _leaves(name, kwargs, False), layer, False)


def tap_output(name: str, output: object, layer: int | None, only_first: bool = False) -> None:
    leaves = _leaves(name, output, True)
    if only_first:
        tensors = [(name, value) for _, value in leaves if isinstance(value, torch.Tensor)]
        leaves = tensors[:1] or leaves
    _tap(leaves, layer, True)


def _tap(leaves: list[tuple[str, Any]], layer: int | None, is_output: bool) -> None:
    others = []
    for name, value in leaves:
        if isinstance(value, torch.Tensor):
            capture_tensor(name, value, layer)
        else:
            others.append((name, value))
    if is_dynamo_compiling():  # a warning would break the graph
        return
    for name, value in others:
        if len(others) == len(leaves) or (is_output and _holds_tensor(value)):
            warn_once(
                f"unpack {name}",
                f"watch cannot unpack {name!r}, a {type(value).__name__}, so it is not saved: "
                "watch the modules inside, or call capture_tensor on its tensors",
            )


def _leaves(name: str, value: Any, is_output: bool, depth: int = _DEPTH) -> list[tuple[str, Any]]:
    """The tensors in a value, and the objects that cannot be opened, each with its name."""
    if isinstance(value, _PLAIN):
        return []
    if isinstance(value, torch.Tensor) or not depth:
        return [(name, value)]
    items: list[tuple[Any, Any]]
    is_struct = hasattr(type(value), "__struct_fields__")  # msgspec
    if isinstance(value, (tuple, list)):
        items = list(enumerate(value))
    elif isinstance(value, Mapping):
        items = list(value.items())
    elif is_output and is_dataclass(value):
        items = [(field.name, getattr(value, field.name, None)) for field in fields(value)]
    elif is_struct:
        items = [(field, getattr(value, field, None)) for field in value.__struct_fields__]
    else:
        return [(name, value)]
    found = []
    for key, item in items:
        found += _leaves(f"{name}.{key}", item, is_output, depth - 1)
    if not is_struct:
        return found
    # With several ranks, SGLang wraps a partial sum in structs. It keeps the key of one rank's sum.
    tensors = [leaf for _, leaf in found if isinstance(leaf, torch.Tensor)]
    if tensors and all(tensor is tensors[0] for tensor in tensors):
        return [(name, tensors[0])]
    return found if tensors and is_output else [(name, value)]


def _holds_tensor(value: object) -> bool:
    if isinstance(value, tuple | list | Mapping):
        return bool(value)  # nested too deeply
    names = (*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ()))
    return any(isinstance(getattr(value, name, None), torch.Tensor) for name in names)
