"""A plugin for either server: the model says what a script says, and bugs can be switched on.

All else is the engine's own: rendering, tokenizing, truncation, grammars, stopping, detokenizing
and parsing. The script is a JSON file of `ids` and a `bug`, which is written before each request.
"""

import importlib.util
import json
import os
from functools import partial
from pathlib import Path

import wrapt

SCRIPT = "WHY_BENCHMARK_SCRIPT"


def register() -> None:
    for module, name, bug, wrapper in _SGLANG if importlib.util.find_spec("sglang") else _VLLM:
        patch = partial(wrapt.wrap_function_wrapper, name=name, wrapper=_switched(bug, wrapper))
        wrapt.register_post_import_hook(patch, module)


def _script() -> dict:
    return json.loads(Path(os.environ[SCRIPT]).read_text())


def _switched(bug, wrapper):
    def call(original, instance, args, kwargs):
        is_on = bug is None or _script()["bug"] == bug
        return wrapper(original, instance, *args, **kwargs) if is_on else original(*args, **kwargs)

    return call


def _token(position: int) -> int:
    ids = _script()["ids"]
    return ids[min(position, len(ids) - 1)]


def _sglang_step(_, worker, batch, *args, **kwargs):
    import torch
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.managers.utils import GenerationBatchResult

    tokens = torch.tensor([_token(len(req.output_ids)) for req in batch.reqs])
    return GenerationBatchResult(LogitsProcessorOutput(None), next_token_ids=tokens)


_running: list[str] = []
_positions: dict[str, int] = {}


def _vllm_execute(_, worker, scheduled):
    _running[:] = scheduled.num_scheduled_tokens
    return None if _running else _vllm_sample(_, worker, None)


def _vllm_sample(_, worker, grammar):
    from vllm.v1.outputs import ModelRunnerOutput

    for each in _running:
        _positions[each] = _positions.get(each, -1) + 1
    tokens = [[_token(_positions[each])] for each in _running]
    return ModelRunnerOutput(req_ids=list(_running), sampled_token_ids=tokens)


def _edit_parameters(edit):
    """SGLang's parameters are a dict, and vLLM's an object."""

    def wrapper(original, _, *args, **kwargs):
        params = original(*args, **kwargs)
        edit(params, isinstance(params, dict))
        return params

    return wrapper


def _without(name, neutral):
    return _edit_parameters(
        lambda params, is_dict: (
            params.update({name: neutral}) if is_dict else setattr(params, name, neutral)
        )
    )


def _drop_schema(params, is_dict):
    if is_dict:
        del params["json_schema"]
    else:
        params.structured_outputs = None


def _sort_schema(params, is_dict):
    if is_dict:
        params["json_schema"] = json.dumps(json.loads(params["json_schema"]), sort_keys=True)
    else:
        outputs = params.structured_outputs
        outputs.json = json.loads(json.dumps(outputs.json, sort_keys=True))


def _sglang_bytes_lost(original, manager, ids_list, *_):
    """As `?`, since SGLang holds a replacement character back until more tokens come."""
    decode = manager.tokenizer.decode
    texts = ("".join(decode([each], skip_special_tokens=True) for each in ids) for ids in ids_list)
    return [text.replace("\ufffd", "?") for text in texts]


def _vllm_bytes_lost(original, detokenizer, token):
    return detokenizer.tokenizer.decode([token])


def _sglang_calls(edit):
    def wrapper(original, _, *args, **kwargs):
        text, calls = original(*args, **kwargs)
        return text, edit(calls, "parameters")

    return wrapper


def _vllm_calls(edit):
    def wrapper(original, _, *args, **kwargs):
        reasoning, content, calls = original(*args, **kwargs)
        return reasoning, content, edit(calls, "arguments")

    return wrapper


def _second_loses_arguments(calls, field):
    setattr(calls[1], field, "{}")
    return calls


def _sglang_stream_drops_calls(original, _, *args, **kwargs):
    return [(text, []) for text, _ in original(*args, **kwargs)]


def _vllm_stream_drops_calls(original, _, *args, **kwargs):
    if delta := original(*args, **kwargs):
        delta.tool_calls = []
    return delta


_PARAMETERS = {
    "penalty dropped": _without("presence_penalty", 0.0),
    "stop dropped": _without("stop", []),
    "schema dropped": _edit_parameters(_drop_schema),
    "schema sorted": _edit_parameters(_sort_schema),
}
_CALLS = {"arguments lost": _second_loses_arguments, "last call lost": lambda calls, _: calls[:-1]}
_TO_PARAMETERS = "ChatCompletionRequest.to_sampling_params"

_MANAGERS, _PARSER = "sglang.srt.managers", "sglang.srt.function_call.function_call_parser"
_SGLANG = [
    (f"{_MANAGERS}.tp_worker", "TpModelWorker.forward_batch_generation", None, _sglang_step),
    (f"{_MANAGERS}.req", "Req._check_str_based_finish", "stop missed", lambda *_: False),
    (
        f"{_MANAGERS}.detokenizer_manager",
        "DetokenizerManager._grouped_batch_decode",
        "tokens decoded alone",
        _sglang_bytes_lost,
    ),
    (_PARSER, "FunctionCallParser.parse_stream_segments", "stream", _sglang_stream_drops_calls),
    *(
        ("sglang.srt.entrypoints.openai.protocol", _TO_PARAMETERS, bug, wrapper)
        for bug, wrapper in _PARAMETERS.items()
    ),
    *(
        (_PARSER, "FunctionCallParser.parse_non_stream", bug, _sglang_calls(edit))
        for bug, edit in _CALLS.items()
    ),
]
_WORKER, _DETOKENIZER = "vllm.v1.worker.worker_base", "vllm.v1.engine.detokenizer"
_VLLM = [
    (_WORKER, "WorkerWrapperBase.execute_model", None, _vllm_execute),
    ("vllm.v1.worker.gpu_worker", "Worker.sample_tokens", None, _vllm_sample),
    (_DETOKENIZER, "check_stop_strings", "stop missed", lambda *_, **__: None),
    (
        _DETOKENIZER,
        "FastIncrementalDetokenizer.decode_next",
        "tokens decoded alone",
        _vllm_bytes_lost,
    ),
    (
        "vllm.parser.abstract_parser",
        "DelegatingParser.parse_delta",
        "stream",
        _vllm_stream_drops_calls,
    ),
    *(
        ("vllm.entrypoints.openai.chat_completion.protocol", _TO_PARAMETERS, bug, wrapper)
        for bug, wrapper in _PARAMETERS.items()
    ),
    *(
        ("vllm.parser.abstract_parser", "DelegatingParser.parse", bug, _vllm_calls(edit))
        for bug, edit in _CALLS.items()
    ),
]
