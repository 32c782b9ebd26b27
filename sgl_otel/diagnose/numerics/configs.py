"""The keys in which a served config differs from the reference's."""

import re
from collections.abc import Mapping
from typing import Any

_NO_EFFECT = re.compile(
    r"(^|\.)(_|auto_map|task_specific|quantization_config|id2label|label2id|vision_|audio_)"
    r"|(dtype|version|use_cache|architectures|token_id|drop(out)?|pdrop|initializer_range)$"
)


def differing_keys(served: Mapping[str, Any], reference: Mapping[str, Any]) -> list[str]:
    """Libraries fill in defaults, so a key that one side lacks counts only in RoPE's scaling."""
    ours, theirs = _flat(served), _flat(reference)
    if not (ours and theirs):
        return []
    return [
        f"the served config has {key} {ours.get(key)}; the reference has {theirs.get(key)}"
        for key in sorted(ours.keys() | theirs.keys())
        if ours.get(key) != theirs.get(key)
        and ((key in ours and key in theirs) or key.endswith(("rope_type", "rope_scaling.factor")))
    ]


def _flat(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """transformers 5 moved `rope_theta` and `rope_scaling` into `rope_parameters`."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        key = re.sub(r"^text_config\.", "", f"{prefix}{name}".replace("_parameters", "_scaling"))
        key = re.sub(r"rope_scaling\.type$", "rope_scaling.rope_type", key)
        key = re.sub(r"^rope_scaling\.(rope_theta|partial_rotary_factor)$", r"\1", key)
        if _NO_EFFECT.search(key) or (key.endswith("rope_type") and value == "default"):
            continue
        if isinstance(value, Mapping):
            flat |= _flat(value, f"{key}.")
        else:
            flat[key] = value
    return flat
