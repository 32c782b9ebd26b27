"""What vLLM really used for a prompt, read from its own objects into the record's names."""

from typing import Any

from sgl_otel.diagnose.record import Record, RequestText, RequestTokens, Server
from sgl_otel.integrations.serving import sampling
from sgl_otel.integrations.serving.callers import AsgiScope
from sgl_otel.integrations.serving.outputs import Constraint, EnginePrompt, Rendering
from sgl_otel.integrations.serving.records import LoadedModel, Setup
from sgl_otel.integrations.vllm import rendering
from sgl_otel.integrations.vllm.grammars import constraint_of, grammar_of

_LOADED = "sgl_otel_model"
_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "n", "max_tokens", "min_tokens"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "ignore_eos"),
    *("skip_special_tokens", "include_stop_str_in_output", "logit_bias", "bad_words"),
    *("allowed_token_ids", "thinking_token_budget"),
)


class VllmPrompt(EnginePrompt):
    def __init__(self, llm: Any, prompt: Any, params: Any, *, is_offline: bool) -> None:
        super().__init__()
        self._llm, self._given, self._is_offline = llm, params, is_offline
        self._request: Any = None
        self._params: Any = None
        notes = prompt if isinstance(prompt, dict) else {"prompt": prompt}
        self._text = notes.get("prompt")
        self._chat = notes.get(rendering.CHAT)
        self._truncation = notes.get(rendering.TRUNCATION)

    def accept(self, request: Any) -> None:
        """`request` is the `EngineCoreRequest`, which has the final ids and parameters."""
        # With `n`, vLLM goes on to put its last sample's parameters on this request.
        self._request, self._params = request, request.sampling_params
        if request.prompt_token_ids is not None:
            self.ids = request.prompt_token_ids
            self.input_tokens = len(self.ids)

    def settings(self) -> Record:
        text = RequestText(rendered=self._text if isinstance(self._text, str) else None)
        record = Record(received_tokens=self.input_tokens, text=text)
        if (request := self._request) is None:
            return record
        record.adapter = request.lora_request and request.lora_request.lora_name
        record.media = len(request.mm_features or ()) + (request.prompt_embeds is not None)
        if self._params is not None:
            self._add_sampling(record, text, self._params)
        if (cut := self._truncation) is not None:
            record.parameters["truncate_prompt_tokens"] = cut.params.truncate_prompt_tokens
            if self._is_offline:
                record.requested["truncate_prompt_tokens"] = cut.params.truncate_prompt_tokens
            record.received_tokens = cut.received_tokens()
            record.truncated = record.received_tokens is None
            text.rendered = cut.text
        return record

    def _add_sampling(self, record: Record, text: RequestText, params: Any) -> None:
        config = self._llm.vllm_config
        used = {name: getattr(params, name) for name in _FIELDS}
        used["top_k"] = params.top_k if params.top_k > 0 else None
        used["stop_token_ids"] = self._given.stop_token_ids  # Without the model's own end tokens.
        if self._is_offline:
            own = {k: v for k, v in used.items() if v != sampling.NEUTRAL.get(k)}
            own |= {"max_tokens": self._given.max_tokens, "stop": params.stop}
            sampling.note_requested(record, own)
        used["logits_processors"] = config.model_config.logits_processors
        used["watermark"] = bool(config.watermark_config and params.watermarking) or None
        record.parameters = sampling.plain_parameters(used)
        record.end_ids = sorted({params.eos_token_id, *params.stop_token_ids} - {None})
        text.stop = params.stop
        if params.structured_outputs:
            record.grammar, text.grammar = grammar_of(params.structured_outputs)
        if params.logit_bias:
            record.tokens = RequestTokens(logit_bias=params.logit_bias)

    def rendering(self) -> Rendering | None:
        return self._chat.rendering() if self._chat else None

    def constraint(self) -> Constraint | None:
        return constraint_of(self._llm, self._request) if self._request else None


def loaded_model(llm: Any, scope: AsgiScope | None) -> LoadedModel:
    if _LOADED not in vars(llm):
        flags = getattr(scope["app"].state, "args", None) if scope else None
        config, tokenizer = llm.vllm_config, llm.tokenizer
        name = config.model_config.served_model_name
        vars(llm)[_LOADED] = LoadedModel(name, tokenizer, lambda: _setup(config, flags))
    model: LoadedModel = vars(llm)[_LOADED]
    return model


def _setup(config: Any, flags: Any) -> Setup:
    import vllm

    model, cache_dtype = config.model_config, config.cache_config.cache_dtype
    server = Server(
        engine="vllm",
        version=vllm.__version__,
        model=model.model,
        revision=model.revision,
        tokenizer=model.tokenizer,
        dtype=str(model.dtype).removeprefix("torch."),
        kv_cache_dtype=None if cache_dtype == "auto" else cache_dtype,
        quantization=model.quantization,
        tensor_parallel=config.parallel_config.tensor_parallel_size,
        speculation=config.speculative_config and config.speculative_config.method,
        context_length=model.max_model_len,
        reasoning_parser=config.structured_outputs_config.reasoning_parser or None,
        tool_parser=getattr(flags, "tool_call_parser", None),
    )
    generation = model.try_get_generation_config()
    from_file = sampling.plain_parameters(generation)
    overrides = sampling.plain_parameters(model.override_generation_config)
    # `--generation-config` names the model's own file, none, or a folder of the operator's.
    of_model = from_file if model.generation_config == "auto" else {}
    of_server = {} if model.generation_config in ("auto", "vllm") else from_file
    return Setup(server, model.hf_config.to_dict(), generation, of_model, of_server | overrides)
