"""A `grammar.compile` span for each traced request with structured output, and its schema.

The API process picks the grammar engine, falling back from xgrammar where that refuses a schema.
The scheduler's process then compiles on a thread pool.
"""

import time
from collections.abc import Sequence
from typing import Any

from sgl_otel._core.guard import contained
from sgl_otel._core.names import grammar as names
from sgl_otel.grammar.telemetry.direct import record_ignored
from sgl_otel.integrations.serving import process
from sgl_otel.integrations.serving.grammars import PooledCompile
from sgl_otel.integrations.serving.hooks import Hooks, Original
from sgl_otel.integrations.serving.outputs import Constraint, Sample
from sgl_otel.integrations.vllm import handoff

HOOKS = Hooks()

_MANAGER = "vllm.v1.structured_output"
_ANY_OBJECT = '{"type": "object"}'
_KINDS = {
    "json": "json_schema",
    "json_object": "json_schema",
    "regex": "regex",
    "choice": "choice",
    "grammar": "ebnf",
    "structural_tag": "structural_tag",
}
_PENDING = "sgl_otel_compile"


def constraint_of(llm: Any, request: Any) -> Constraint | None:
    """In the API process: the schema of an `EngineCoreRequest`, if it has one."""
    params = request.sampling_params
    options = params and params.structured_outputs
    if not options or (options.json is None and not options.json_object):
        return None
    schema, engine = grammar_of(options)[1], _engine(options)

    def answer(sample: Sample) -> str:
        ids, parser = list(sample.token_ids), _reasoning_parser(llm, request)
        if parser is None and params.detokenize:
            return sample.text
        start = grammar_start(parser, request.prompt_token_ids, ids) if parser else 0
        return str(llm.tokenizer.decode(ids[start:], skip_special_tokens=True))

    return Constraint(schema, lambda span: record_ignored(span, engine, schema), answer)


def grammar_start(parser: Any, prompt: Sequence[int], output: Sequence[int]) -> int:
    """The first output token that the grammar applied to, found as the scheduler finds it.

    A parser's `extract_content_ids` is no guide: several return nothing, or raise.
    """
    so_far = list(prompt)
    for at, token in enumerate(output):
        so_far.append(token)
        if (end := parser.find_reasoning_end([token])) is None:
            if parser.is_reasoning_end_streaming(so_far, (token,)):
                return at + 1
        elif end.offset == 0:
            return at if end.implicit else at + 1
    return len(output)


def _reasoning_parser(llm: Any, request: Any) -> Any:
    """A new one, or None where the grammar holds from the first token, by the scheduler's rule."""
    config = llm.vllm_config.structured_outputs_config
    if not config.reasoning_parser or config.enable_in_reasoning or request.reasoning_ended:
        return None
    from vllm.reasoning import ReasoningParserManager

    kind = ReasoningParserManager.get_reasoning_parser(config.reasoning_parser)
    parser = kind(tokenizer=llm.tokenizer, **(request.reasoning_parser_kwargs or {}))
    ended = request.reasoning_ended is None and parser.is_reasoning_end(request.prompt_token_ids)
    return None if ended else parser


def _engine(options: Any) -> str:
    return "llguidance" if options._backend == "guidance" else str(options._backend)


def grammar_of(options: Any) -> tuple[str, object]:
    """The kind of constraint, and its schema, pattern or grammar."""
    field = next(field for field in _KINDS if getattr(options, field) is not None)
    return _KINDS[field], _ANY_OBJECT if field == "json_object" else getattr(options, field)


@HOOKS.wrap(_MANAGER, "StructuredOutputManager.grammar_init")
def _grammar_init(original: Original, manager: Any, request: Any) -> Any:
    _begin(request)
    try:
        return original(manager, request)
    except Exception as error:  # The grammar engine could not be set up.
        _end(request, error)
        raise


@contained
def _begin(request: Any) -> None:
    if request.structured_output_request is None:
        return
    if traced := handoff.read(request.request_id, request.trace_headers):
        process.start()
        options = request.structured_output_request.params
        compile_ = PooledCompile(traced.context, traced.id, _engine(options), *grammar_of(options))
        if options._backend_was_auto and options._backend != "xgrammar":
            compile_.span.set({names.ENGINE_REASON: "vLLM fell back from xgrammar"})
        compile_.queued_ns = time.time_ns()
        setattr(request, _PENDING, compile_)


@HOOKS.wrap(_MANAGER, "StructuredOutputManager._create_grammar")
def _create_grammar(original: Original, request: Any, *args: Any, **kwargs: Any) -> Any:
    compile_ = getattr(request, _PENDING, None)
    if compile_ is None:
        return original(request, *args, **kwargs)
    try:
        grammar = compile_.run(original, request, *args, **kwargs)
    except Exception as error:
        _end(request, error)
        raise
    _end(request)
    return grammar


@contained
def _end(request: Any, error: Exception | None = None) -> None:
    if compile_ := vars(request).pop(_PENDING, None):
        if error is not None:
            compile_.fail(str(error), "invalid")
        compile_.end()
