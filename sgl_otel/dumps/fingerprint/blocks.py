"""Finds each layer's attention and MLP in any model, so that a server and its reference agree."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

EMBEDDING, ATTENTION, MLP, NORM = "embedding", "attention", "mlp", "norm"
"""The roles. Whatever mixes tokens counts as attention, such as a state-space block."""

_ROLES = {
    MLP: re.compile(r"mlp|ffn|feed_?forward|moe|experts$|^fc2$|channel_mix"),
    ATTENTION: re.compile(r"attn|attention|mixer|mamba|ssm|deltanet|temporal_block|conv$"),
}
_AROUND_LAYERS = {
    EMBEDDING: re.compile(r"embed_(tokens|in)|wte|(word_|tok_)?embeddings"),
    NORM: re.compile(r"norm(_f)?|ln_f|final_(layer_?)?norm"),
}
_AUXILIARY = re.compile(r"norm|(^|_)ln(_|\d|$)|dropout|boundary|communicator|(gate|router)$")
_OTHER_MODALITY = re.compile(r"vision|visual|image|audio|speech|(^|[._])(vit|mtp|encoder)([._]|$)")


@dataclass(frozen=True)
class Block:
    path: str
    module: Any
    layer: int | None
    role: str | None


def find_blocks(modules: Iterable[tuple[str, Any]]) -> list[Block]:
    """The language model's embedding, its layers' blocks and its final norm.

    `modules` is `model.named_modules()`. A block's tap is the first tensor that it returns.
    A layer in which no block is recognised is its own block, with no role.
    """
    modules = list(modules)
    stacks: dict[str, list[Block]] = defaultdict(list)
    for path, module in modules:
        if found := re.fullmatch(r"((?:[^.]*[^.\d][^.]*\.)*)(\d+)(?:\.([^.]+))?", path):
            role = _role(found[3], type(module).__name__) if found[3] else None
            if role or not (found[3] or _is_absent(module)):
                stacks[found[1]].append(Block(path, module, int(found[2]), role))
    if not stacks:
        return []

    def merit(stack: str) -> tuple[bool, int, int]:
        roles = sum(block.role is not None for block in stacks[stack])
        return not _OTHER_MODALITY.search(stack), roles, len(stacks[stack])

    stack = max(stacks, key=merit)
    recognised = {block.layer for block in stacks[stack] if block.role}
    parent = stack.removesuffix(".").rpartition(".")[0]

    def beside_layers(role: str) -> list[Block]:
        return [
            Block(path, module, None, role)
            for path, module in modules
            if path.rpartition(".")[0] == parent and not _is_absent(module)
            if _AROUND_LAYERS[role].fullmatch(path.rpartition(".")[2])
        ]

    inside = [block for block in stacks[stack] if block.role or block.layer not in recognised]
    return [*beside_layers(EMBEDDING), *inside, *beside_layers(NORM)]


def _role(name: str, kind: str) -> str | None:
    """By its name, and else by its class. A `mixer` can be anything, so there the class decides."""
    name, kind = name.lower(), kind.lower()
    if _AUXILIARY.search(name) or _AUXILIARY.search(kind) or kind == "identity":
        return None
    # A class begins with its model's name, as Qwen3MoeAttention does, so its last word counts.
    matches = [(m.end(), role) for role, words in _ROLES.items() for m in words.finditer(kind)]
    by_name = next((role for role, words in _ROLES.items() if words.search(name)), None)
    return max(matches)[1] if matches and (by_name is None or name == "mixer") else by_name


def _is_absent(module: object) -> bool:
    """A pipeline stage holds placeholders for the other stages' modules."""
    return type(module).__name__ == "PPMissingLayer"
