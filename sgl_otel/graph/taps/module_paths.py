"""The paths of a model's modules, be they `nn.Module`s or plain objects with a `forward` method."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import ModuleType

import torch

_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict)
_TRANSPARENT = "_orig_mod"  # what torch.compile wraps a module in


@dataclass(frozen=True)
class PlacedModule:
    module: object
    paths: tuple[str, ...]
    """Its spellings, the usual one first."""
    layer: object | None
    """The numbered module that holds it. A module that layers share is found once in each."""


def find_modules(model: object) -> Iterator[PlacedModule]:
    return _walk(model, ("",), (), None, set())


def match_path(pattern: str, path: str) -> bool:
    return _match(pattern.split(".") if pattern else [], path.split(".") if path else [])


def _match(pattern: Sequence[str], path: Sequence[str]) -> bool:
    if not pattern:
        return not path
    if pattern[0] == "**":
        return any(_match(pattern[1:], path[at:]) for at in range(len(path) + 1))
    return bool(path) and fnmatchcase(path[0], pattern[0]) and _match(pattern[1:], path[1:])


def _walk(
    node: object,
    paths: tuple[str, ...],
    parents: tuple[int, ...],
    layer: object | None,
    seen: set[tuple[int, int]],
) -> Iterator[PlacedModule]:
    if id(node) in parents or (id(node), id(layer)) in seen:
        return
    seen.add((id(node), id(layer)))
    children = [(name, child) for name, child in _children(node) if _holds_modules(child)]
    # An object that is only a list of layers, as mini-sglang's OPList, may be spelt without it.
    is_list = paths != ("",) and len(children) == 1 and isinstance(children[0][1], list | tuple)
    if _has_forward(node) and not isinstance(node, _CONTAINERS):
        yield PlacedModule(node, paths, layer)
        if layer is None and any(part.isdecimal() for part in paths[0].split(".")):
            layer = node
    for name, child in children:
        spelt = tuple(f"{path}.{name}".removeprefix(".") for path in paths)
        if name == _TRANSPARENT:
            spelt = paths + spelt
        elif is_list and not isinstance(node, list | tuple | dict):
            spelt += paths
        yield from _walk(child, spelt, (*parents, id(node)), layer, seen)


def _children(node: object) -> Iterator[tuple[str, object]]:
    if isinstance(node, list | tuple):
        yield from ((str(at), item) for at, item in enumerate(node))
    elif isinstance(node, dict):
        yield from ((str(key), item) for key, item in node.items())
    else:
        if isinstance(node, torch.nn.Module):
            yield from node.named_children()
        attributes = getattr(node, "__dict__", {}).items()
        yield from ((name, value) for name, value in attributes if not name.startswith("_"))


def _holds_modules(node: object, depth: int = 3) -> bool:
    if isinstance(node, list | tuple | dict):
        return depth > 0 and any(_holds_modules(child, depth - 1) for _, child in _children(node))
    return _has_forward(node)


def _has_forward(node: object) -> bool:
    # Looked up on the class, so that no __getattr__ or property of the user's runs.
    return not isinstance(node, type | ModuleType) and callable(
        getattr(type(node), "forward", None)
    )
