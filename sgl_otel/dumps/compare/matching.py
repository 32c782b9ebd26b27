"""Decides which taps of A are compared with which taps of B.

Within one engine, that is by key. Servers differ from transformers in two ways: they fuse
projections, and their layers leave the residual sum to the next norm. Between engines, each side's
taps are therefore first given the names that transformers would use.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sgl_otel.dumps.records import ModelInfo, Tap
from sgl_otel.dumps.tokens import is_logits

Taps = Mapping[str, Tap]

Recipe = tuple[tuple[str, ...], ...]
"""Sections side by side, each the sum of some taps."""

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_LOGITS = "logits"


@dataclass(frozen=True)
class Match:
    key: str
    """B's tap, which names the match."""
    a: Recipe
    b: Recipe


@dataclass(frozen=True)
class Matching:
    matches: list[Match]
    """In B's execution order."""
    rest_a: list[str]
    rest_b: list[str]
    is_translated: bool = False


def match_taps(a: Taps, model_a: ModelInfo, b: Taps, model_b: ModelInfo) -> Matching:
    engines = {model_a.engine, model_b.engine} - {None}
    if translate := len(engines) > 1 or _is_fused(a) != _is_fused(b):
        names_a, names_b = _translate(a, model_a), _translate(b, model_b)
    else:
        names_a, names_b = _spellings(a), _spellings(b)
    found: dict[str, Match] = {}
    for name, recipe in names_b.items():
        key = recipe[0][0]
        if name in names_a and key not in found:
            found[key] = Match(key, names_a[name], recipe)
    used_a, used_b = (
        {key for match in found.values() for part in getattr(match, side) for key in part}
        for side in "ab"
    )
    matches = [found[key] for key in b if key in found]
    rest_a, rest_b = [k for k in a if k not in used_a], [k for k in b if k not in used_b]
    return Matching(matches, rest_a, rest_b, translate)


def module_of(key: str) -> str:
    """`layers.3.mlp` for `layers.3.mlp.output.0`."""
    return re.sub(r"(^|\.)(input|output)(\.[^#]*)?$", "", key)


def _is_fused(taps: Taps) -> bool:
    return any(part in FUSED for key in taps for part in key.split("."))


def _spellings(taps: Taps) -> dict[str, Recipe]:
    """A plain file may name `layers.3.mlp.output` by its module's path, `model.layers.3.mlp`."""
    names: dict[str, Recipe] = {key: ((key,),) for key in taps}
    for key, tap in taps.items():
        if tap.layer is not None and "#" not in key:
            name = re.sub(r"(^|\.)output$", "", tap.name)
            names.setdefault(f"{tap.layer}/{name}", ((key,),))
    return names


def _translate(taps: Taps, model: ModelInfo) -> dict[str, Recipe]:
    """Every quantity that a side's taps give, by its name in transformers. The best comes first."""
    own = {_plain_name(tap): key for key, tap in taps.items()}
    names: dict[str, Recipe] = {}
    is_fused = bool(model.sections) or _is_fused(taps)
    is_split = model.split_residual if model.engine else is_fused
    for name, key in own.items():
        if is_logits(taps[key]):
            names[_LOGITS] = ((key,),)
        for alias, parts in _aliases(name, is_split, is_fused):
            if all(part in own for section in parts for part in section):
                names.setdefault(alias, tuple(tuple(own[p] for p in section) for section in parts))
    return names


def _plain_name(tap: Tap) -> str:
    name = re.sub(r"\.(hidden_states|last_hidden_state)$", "", tap.key)
    return name if tap.layer is not None else re.sub(r"^(model\.)+(?!output|input)", "", name)


def _aliases(name: str, is_split: bool, is_fused: bool) -> Iterator[tuple[str, Recipe]]:
    itself: Recipe = ((name,),)
    module = module_of(name)
    part = name.removeprefix(module).lstrip(".")
    parent, _, last = module.rpartition(".")
    is_result = part in ("output", "output.0")
    if is_split and re.fullmatch(r"layers\.\d+", module):
        if is_result:
            yield f"{module}.output", ((name, f"{module}.output.1"),)
            yield f"{module}.output", ((name, f"{module}.post_attention_layernorm.output.1"),)
            yield f"{module}.mlp.output", itself
    elif "norm" in last and part == "input.0":
        yield f"{module}.input", ((name, f"{module}.input.1"),)
    elif "norm" in last and part == "output.1":
        yield f"{module}.input", itself
    elif last == "attn" and parent.endswith("self_attn") and is_result:
        yield f"{parent}.o_proj.input", itself
    elif last == "act_fn" and is_fused:  # it also multiplies by the up projection
        yield f"{parent}.{'down_proj.input' if is_result else 'gate_up_proj.output'}", itself
    elif last != "rotary_emb":  # transformers' returns angles, and a server's rotated values
        yield f"{module}.output" if is_result else name, itself
    for fused, sections in FUSED.items():
        if last == sections[0] and part == "input":
            yield f"{parent}.{fused}.input", itself
        elif last == sections[0] and is_result:
            yield f"{parent}.{fused}.output", tuple((f"{parent}.{s}.{part}",) for s in sections)
