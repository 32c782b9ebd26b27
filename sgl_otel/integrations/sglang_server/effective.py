"""What SGLang really used for a prompt, read from its own objects into the record's names."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from sgl_otel.diagnose.record import Record, RequestText, RequestTokens, Server
from sgl_otel.integrations.serving import sampling
from sgl_otel.integrations.serving.outputs import Constraint, EnginePrompt, Rendering
from sgl_otel.integrations.serving.records import LoadedModel, Setup
from sgl_otel.integrations.sglang_server.grammars import KINDS, constraint_of

_ANY_TOP_K = 1 << 30
_GREEDY = 1e-6
_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "sampling_seed", "n", "max_new_tokens"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "min_new_tokens"),
    *("stop_token_ids", "ignore_eos", "skip_special_tokens", "no_stop_trim", "logit_bias"),
)


class SglangPrompt(EnginePrompt):
    def __init__(self, manager: Any, given: Mapping[str, Any], text: object) -> None:
        """`given` are the sampling parameters as the engine's own API got them."""
        super().__init__()
        self.received_tokens: int | None = None
        self.limit: int | None = None
        """The length at which the scheduler ended a sample, which it may have lowered."""
        self.chat: Rendering | None = None
        self._manager, self._given, self._text = manager, given, text
        self._params: Any = None
        self._adapter: str | None = None
        self._media = 0
        self._has_processor = False

    def accept(self, tokenized: Any) -> None:
        self.ids, self._params = tokenized.input_ids or (), tokenized.sampling_params
        self.input_tokens = len(self.ids) or None
        self._adapter = tokenized.lora_name
        self._has_processor = bool(getattr(tokenized, "custom_logit_processor", None))
        self._media = len(tokenized.mm_inputs.mm_items) if tokenized.mm_inputs else 0
        self._media += getattr(tokenized, "input_embeds", None) is not None
        self._media += tokenized.positional_embed_overrides is not None

    def settings(self) -> Record:
        text = RequestText(rendered=self._text if isinstance(self._text, str) else None)
        record = Record(
            received_tokens=self.received_tokens,
            adapter=self._adapter,
            media=self._media,
            text=text,
        )
        if (params := self._params) is None or not self._manager.is_generation:
            return record
        sampling.note_requested(record, self._given)
        record.parameters = self._parameters(params)
        if not params.ignore_eos:
            record.end_ids = sorted({*_end_ids(self._manager), *(params.stop_token_ids or ())})
        text.stop = params.stop_strs
        record.grammar = next((kind for kind in KINDS if getattr(params, kind)), None)
        text.grammar = record.grammar and getattr(params, record.grammar)
        if params.logit_bias:
            biases = {int(token): bias for token, bias in params.logit_bias.items()}
            record.tokens = RequestTokens(logit_bias=biases)
        return record

    def _parameters(self, params: Any) -> dict[str, Any]:
        manager = self._manager
        used = {name: getattr(params, name) for name in _FIELDS}
        asked = {**(manager.preferred_sampling_params or {}), **self._given}.get("temperature")
        if asked is not None and asked < _GREEDY:  # SGLang has made it 1, with a top-k of 1.
            used["temperature"], used["top_k"] = 0.0, None
        elif params.top_k >= _ANY_TOP_K:
            used["top_k"] = None
        if self.limit is not None:
            used["max_new_tokens"] = self.limit
        used["logits_processors"] = [None] * self._has_processor
        used["watermark"] = params.watermark is not None or None
        used["thinking_token_budget"] = (params.custom_params or {}).get("thinking_budget")
        used["speculative_accept_threshold"] = _accept_threshold(manager)
        return sampling.plain_parameters(used)

    def rendering(self) -> Rendering | None:
        return self.chat

    def constraint(self) -> Constraint | None:
        schema = self._params and self._params.json_schema
        return constraint_of(schema, self._manager.tokenizer) if schema else None


def loaded_model(manager: Any) -> LoadedModel:
    """A new one after the weights were updated from another folder."""
    return _loaded_model(manager, manager.model_path)


@lru_cache(maxsize=1)
def _loaded_model(manager: Any, _path: str) -> LoadedModel:
    return LoadedModel(manager.served_model_name, manager.tokenizer, lambda: _setup(manager))


def _setup(manager: Any) -> Setup:
    import sglang

    model, flag = manager.model_config, manager.config_value
    server = Server(
        engine="sglang",
        version=sglang.__version__,
        model=manager.model_path,
        revision=flag("revision"),
        tokenizer=flag("tokenizer_path"),
        dtype=str(model.dtype).removeprefix("torch."),
        kv_cache_dtype=None if flag("kv_cache_dtype") == "auto" else flag("kv_cache_dtype"),
        quantization=model.quantization,
        tensor_parallel=flag("tp_size"),
        speculation=flag("speculative_algorithm"),
        # The cache, too, bounds a request's length.
        context_length=manager.max_req_len or model.context_len,
        reasoning_parser=flag("reasoning_parser"),
        tool_parser=flag("tool_call_parser"),
    )
    generation = model.hf_generation_config
    return Setup(
        server,
        model.hf_config.to_dict(),
        generation.to_diff_dict() if generation else {},
        sampling.plain_parameters(model.get_default_sampling_params()),
        sampling.plain_parameters(manager.preferred_sampling_params or {}),
    )


@lru_cache(maxsize=1)
def _end_ids(manager: Any) -> frozenset[int]:
    tokenizer = manager.tokenizer
    ids = {
        *(manager.model_config.hf_eos_token_id or ()),
        *(getattr(tokenizer, "additional_stop_token_ids", None) or ()),
        getattr(tokenizer, "eos_token_id", None),
    }
    return frozenset(id_ for id_ in ids if id_ is not None)


@lru_cache(maxsize=1)
def _accept_threshold(manager: Any) -> float | None:
    """Below 1, a draft is accepted that the model would not have drawn."""
    flags = (f"speculative_accept_threshold_{kind}" for kind in ("single", "acc"))
    lowest: float = min(map(manager.config_value, flags))
    return lowest if lowest < 1 and manager.config_value("speculative_algorithm") else None
