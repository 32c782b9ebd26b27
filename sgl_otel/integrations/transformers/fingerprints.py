"""In flight mode, gives each sequence of a traced `generate` call a fingerprint."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from sgl_otel._core.environment import env, env_flag
from sgl_otel._core.guard import contained
from sgl_otel.spans import contexts
from sgl_otel.spans.generations import BATCH_KEY
from sgl_otel.spans.text.secrets import strike


def fingerprinting(model: Any, arguments: Mapping[str, Any]) -> AbstractContextManager[None]:
    """To be entered in the call's context, which has the generation of each prompt."""
    is_asked = (env("SGLANG_GRAPH_DEBUG_MODE") or "").lower() == "flight"
    may_be_on = is_asked or "sgl_otel.graph.gdebug" in sys.modules
    return (may_be_on and _block(model, arguments)) or nullcontext()


@contained
def _block(model: Any, arguments: Mapping[str, Any]) -> AbstractContextManager[None] | None:
    if "sgl_otel.graph.gdebug" not in sys.modules and not env_flag("SGLANG_GRAPH_DEBUG"):
        return None
    from sgl_otel.graph import batch, gdebug
    from sgl_otel.graph.taps.generate import generating

    def setting(name: str) -> Any:
        configurations = (arguments.get("generation_config"), model.generation_config)
        found = (arguments.get(name), *(getattr(each, name, None) for each in configurations))
        return next((value for value in found if value is not None), None)

    generations: Any = contexts.get_current()[BATCH_KEY]
    if not (gdebug.enabled() and batch.is_flight_mode() and generations[0].span.recording):
        return None
    if model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        return None
    # Beams change rows, and drafts share them with the prompt. Their steps are still checked.
    is_drafted = setting("assistant_model") is not None or setting("prompt_lookup_num_tokens")
    if is_drafted or (setting("num_beams") or 1) > 1:
        return generating(model, ())
    mask, ends = arguments.get("attention_mask"), setting("eos_token_id")
    ends = ends.tolist() if hasattr(ends, "tolist") else ends
    end_ids = frozenset(ends if isinstance(ends, list | tuple) else [ends])
    is_grid = mask is not None and mask.ndim == 2 and len(mask) == len(generations)
    paddings = (mask.cumsum(1) == 0).sum(1).tolist() if is_grid else [0] * len(generations)  # type: ignore[union-attr]
    rows = []
    for generation, padding in zip(generations, paddings, strict=True):
        prompt = generation.given_prompt
        has_credential = isinstance(prompt, str) and strike(prompt) != prompt
        for choice in range(setting("num_return_sequences") or 1):
            rows.append(
                batch.OpenFingerprint(str(choice), generation.span.context, padding, end_ids)
            )
            rows[-1].has_ended = has_credential  # its ids would spell out what was struck
    return generating(model, rows)
