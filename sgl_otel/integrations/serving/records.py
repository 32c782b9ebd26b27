"""Joins what the engine used, what the caller sent and what it got into the records of `why`."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from sgl_otel._core.guard import contained
from sgl_otel.diagnose.record import (
    ChoiceRecord,
    ChoiceText,
    ChoiceTokens,
    Record,
    RequestText,
    RequestTokens,
    Server,
    Source,
)
from sgl_otel.diagnose.served import ServedModel
from sgl_otel.integrations.parameters import record_parameters
from sgl_otel.integrations.serving import bodies, sampling
from sgl_otel.integrations.serving.outputs import EnginePrompt, Rendering, Sample
from sgl_otel.spans.span import RecordingSpan
from sgl_otel.spans.text.media import without_media

_ALWAYS_SHOWN = ("max_tokens", "temperature", "top_p")


@dataclass(frozen=True)
class Setup:
    """How an engine was started."""

    server: Server
    config: dict[str, Any]
    generation_config: dict[str, Any]
    model_defaults: Mapping[str, Any]
    """The sampling parameters that it takes from the model's files."""
    server_defaults: Mapping[str, Any]
    """Those that it takes from its own flags."""


class LoadedModel:
    """One for each engine object. `read_setup` is called once, on the checker's thread."""

    def __init__(self, name: str, tokenizer: Any, read_setup: Callable[[], Setup]) -> None:
        self.name, self.tokenizer = name, tokenizer
        self._read_setup = read_setup

    @cached_property
    def setup(self) -> Setup:
        return self._read_setup()

    @cached_property
    def served(self) -> ServedModel:
        setup = self.setup
        model, tokenizer = _absolute(setup.server.model), _absolute(setup.server.tokenizer)
        server = replace(
            setup.server,
            replica=f"{socket.gethostname()}:{os.getpid()}",
            model=model,
            tokenizer=None if tokenizer == model else tokenizer,
        )
        return ServedModel(server, self.tokenizer, setup.config, setup.generation_config)


def _absolute(name: str | None) -> str | None:
    """A folder is found again from any other. A name on the Hub stays as it is."""
    return os.path.abspath(name) if name and os.path.isdir(name) else name


@contained
def write(
    span: RecordingSpan,
    model: LoadedModel,
    prompts: Sequence[EnginePrompt],
    http: bodies.Http | None,
    *,
    stream: bool,
    error: str | None,
    with_content: bool,
) -> None:
    if not prompts:
        return
    sent = bodies.ReceivedRequest(http) if http else None
    records, template = [], None
    for prompt in prompts:
        record = _record(prompt)
        record.stream, record.error = stream, error
        if not (record.choices or error):  # The client hung up before any output was due.
            record.choices = [ChoiceRecord(text=ChoiceText())]
        if rendering := prompt.rendering():
            _add_rendering(record, rendering)
            template = rendering.template
        if sent:
            sent.fill_in(record)
        if record.requested.get("use_beam_search"):  # Its steps are no samples of a prompt.
            return
        if with_content and record.text and record.text.messages:
            record.text.messages = without_media(record.text.messages)
        record.sources = _sources(record, model.setup)
        records.append(record)
    if sent and not error:
        sent.add_replies([choice for record in records for choice in record.choices])
    used, sources = records[0].parameters, records[0].sources
    shown = {name: used[name] for name in (*_ALWAYS_SHOWN, *sources) if name in used}
    record_parameters(
        span, {k: v for k, v in shown.items() if k not in sampling.COUNTED}, text=False
    )
    model.served.finish(span, records, template, with_content=with_content)


def _record(prompt: EnginePrompt) -> Record:
    record = prompt.settings()
    record.text = record.text or RequestText()
    record.tokens = record.tokens or RequestTokens()
    record.tokens.prompt = list(prompt.ids)
    record.prompt_tokens, record.cached_tokens = prompt.input_tokens, prompt.cached_tokens
    record.choices = [_choice(sample, record.text.stop) for sample in prompt.in_order()]
    if record.text.stop:
        record.parameters["stop"] = len(record.text.stop)
    return record


def _choice(sample: Sample, stop_strings: Sequence[str]) -> ChoiceRecord:
    text = ChoiceText(raw=sample.text if sample.has_text else None)
    choice = ChoiceRecord(
        id=sample.id,
        finish_reason=sample.finish_reason,
        output_tokens=sample.output_tokens,
        reasoning_tokens=sample.reasoning_tokens or None,
        retractions=sample.retractions,
        valid=sample.is_valid,
        text=text,
        tokens=ChoiceTokens(ids=list(sample.token_ids)),
    )
    if isinstance(sample.matched, int):
        choice.stopped_by, choice.stop_id = "token", sample.matched
    elif sample.matched is not None:
        text.stop_string = sample.matched
        choice.stopped_by = "string" if sample.matched in stop_strings else "regex"
    return choice


def _add_rendering(record: Record, rendering: Rendering) -> None:
    assert record.text is not None
    record.chat, text = True, record.text
    text.template_arguments = rendering.arguments
    text.rendered = rendering.text or text.rendered
    if rendering.messages is not None:
        text.messages = rendering.messages
        text.tools = rendering.tools or []
    for name, default in (("add_generation_prompt", True), ("continue_final_message", False)):
        if bool(rendering.arguments.get(name, default)) != default:
            record.parameters[name] = not default


def _sources(record: Record, setup: Setup) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    for name, value in record.parameters.items():
        asked = record.requested.get(name)
        if asked is not None and (name != "max_tokens" or asked == value):
            sources[name] = "request"
        elif name in setup.server_defaults and setup.server_defaults[name] == value:
            sources[name] = "server"
        elif name in setup.model_defaults and setup.model_defaults[name] == value:
            sources[name] = "model"
        elif name == "max_tokens" and asked is None and _fills_context(record, setup.server):
            pass
        elif value != sampling.NEUTRAL.get(name):
            sources[name] = "server"
    return sources


def _fills_context(record: Record, server: Server) -> bool:
    """With no limit, an engine allows what is left of the context, less a few reserved tokens."""
    room = (server.context_length or 0) - (record.prompt_tokens or 0)
    return bool(record.parameters["max_tokens"] >= room - 8)
