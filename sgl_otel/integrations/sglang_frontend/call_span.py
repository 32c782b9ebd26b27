"""The span of one `gen` or `select`."""

from collections.abc import Mapping
from typing import Any

from opentelemetry.context import Context

from sgl_otel._core.guard import contained, warn_once
from sgl_otel._core.names import clients, genai
from sgl_otel.integrations.clients.calls import HOST_KEY, LiveCall
from sgl_otel.integrations.clients.listeners import Ending
from sgl_otel.integrations.clients.outcomes import record_reply
from sgl_otel.integrations.clients.request import record_body, record_request
from sgl_otel.integrations.parameters import record_parameters, record_requested_schema
from sgl_otel.integrations.sglang_frontend import backends, forwarding
from sgl_otel.integrations.sglang_frontend.executors import ExecutorState
from sgl_otel.spans import contexts
from sgl_otel.spans.generations import start_generation
from sgl_otel.spans.span import RecordingSpan
from sgl_otel.spans.text import media, secrets
from sgl_otel.spans.validity import record_validity
from sgl_otel.wire import Request
from sgl_otel.wire.protocols.sglang import GENERATE

_SCORES = ("normalized_unconditional_prompt_logprobs", "normalized_prompt_logprobs", "scores")


class CallSpan:
    """The backend's own HTTP calls are recorded on this span, and get none of their own."""

    def __init__(
        self, executor: Any, state: ExecutorState, verb: str, name: str | None, parent: Context
    ) -> None:
        backend = executor.backend
        self._prompt = backends.prompt_of(executor)
        self._is_select = verb == "select"
        self._keeps_prompt = backends.kind_of(backend) is not backends.OPENAI
        self._api_key = getattr(backend, "api_key", None)
        self._schema: object = None
        self._calls: list[LiveCall] = []
        self._texts: list[Any] | None = None
        self._pieces: list[str] = []
        self._meta_info: Any = None
        self.generation = start_generation(
            name,
            model=backends.model_of(backend),
            provider=backends.kind_of(backend).provider,
            operation=genai.TEXT_COMPLETION if isinstance(self._prompt, str) else genai.CHAT,
            attributes={
                **state.attributes,
                **backends.server_of(backend),
                clients.CHAT_TEMPLATE: getattr(executor.chat_template, "name", None),
            },
            parent=parent,
            verb=verb,
            durable=False,
        )
        self.span = self.generation.span
        self.context = contexts.set_value(HOST_KEY, self, self.span.context)

    @contained
    def ask(self, executor: Any, parameters: Any) -> None:
        """Record the request of a `gen`."""
        if not self.span.recording:
            return
        record_parameters(self.span, {**vars(parameters), "stream": bool(executor.stream)})
        self._schema = getattr(parameters, "json_schema", None)
        if self._schema is not None:
            record_requested_schema(self.span, self._schema)
            self._note_dropped_schema(executor, parameters)
        self._record_prompt(executor)

    @contained
    def offer(self, executor: Any, choices: Any, temperature: Any, method: Any) -> None:
        """Record the request of a `select`."""
        record_parameters(self.span, {"temperature": temperature})
        self.span.set_text(clients.SELECT_CHOICES, choices)
        if backends.kind_of(executor.backend) is not backends.OPENAI:  # That one ignores it.
            self.span.set({clients.SELECT_METHOD: type(method).__name__})
        self._record_prompt(executor)

    def adopt(self, call: LiveCall) -> None:
        self._calls.append(call)
        # A select sends token ids, one by one, and RuntimeEndpoint's body comes through `sending`.
        if self._is_select or len(self._calls) > 1 or call.request.protocol is GENERATE:
            return
        record_request(self.generation, call.request, call.schema, keep_prompt=self._keeps_prompt)
        self._schema = self._schema if call.schema is None else call.schema

    def sending(self, request: Request) -> None:
        if self.span.recording and not self._is_select:
            record_body(self.generation, request, keep_prompt=True)

    @contained
    def chunk(self, result: Any) -> None:
        piece, self._meta_info = result
        if self.span.recording:
            self.generation.chunk("")
            self._pieces.append(piece)

    @contained
    def answer(self, result: Any) -> None:
        texts, self._meta_info = result
        self._texts = texts if isinstance(texts, list) else [texts]

    @contained
    def decide(self, decision: Any) -> None:
        self._texts, found = [decision.decision], decision.meta_info or {}
        scores = next((found[key] for key in _SCORES if found.get(key) is not None), None)
        if scores is not None:
            self.span.set({clients.SELECT_SCORES: [float(score) for score in scores]})

    @contained
    def speculate(self, whole: object) -> None:
        """`whole` is what this generation's request got, or None if it used an earlier one's."""
        reused = whole is None
        mark = clients.SPECULATION_REUSED if reused else clients.SPECULATION_REQUESTED
        self.span.set({clients.SPECULATION: mark})
        self.span.set_text(clients.SPECULATION_TEXT, whole)

    @property
    def last_reply(self) -> str | None:
        choices = self._calls[-1].reply.choices if self._calls else None
        return choices[0].text if choices else None

    @contained
    def end(self, error: BaseException | None = None) -> None:
        try:
            for call in self._calls:
                call.finish(Ending(error, is_early=True))
            if self.span.recording:
                if error is not None:
                    self._fail(error)
                self._record_result(is_whole=error is None)
        finally:
            self._calls.clear()
            self.context = Context()  # A cycle would keep the prompt until the next collection.
            self.generation.end()

    def _record_prompt(self, executor: Any) -> None:
        prompt = self._prompt
        if self.span.wants_content:
            if executor.images_:
                found = [media.digest(encoded) for _, encoded in executor.images_]
                self.span.set({clients.REQUEST_MEDIA: found})
            if not isinstance(prompt, str):
                prompt = media.without_media(prompt)
        self.generation.prompt(prompt)

    def _note_dropped_schema(self, executor: Any, parameters: Any) -> None:
        backend = executor.backend
        dropped = backends.kind_of(backend).drops_schema and not forwarding.is_sent(parameters)
        self.span.set({clients.REQUEST_SCHEMA_DROPPED: dropped})
        if dropped and executor.num_api_spec_tokens is None:
            warn_once(
                "json_schema dropped",
                f"SGLang dropped gen(json_schema=...): its {backend.__class__.__name__} backend "
                "does not send it. Call sgl_otel.forward_json_schema() to have it sent",
            )
        elif dropped:
            forwarding.warn_of_speculation()

    def _fail(self, error: BaseException) -> None:
        secrets.remember(str(self._api_key or ""))
        self.span.fail(error)
        # RuntimeEndpoint raises KeyError('text') at an error event.
        if isinstance(error, KeyError) and self._calls and (said := self._calls[-1].reply.error):
            self.span.fail(f"The server ended the stream: {said.message}", "RuntimeError")

    def _record_result(self, *, is_whole: bool) -> None:
        generation = self.generation
        if self._calls:
            self._record_calls()
        reason = self._record_meta_info()
        texts = self._texts
        if self._pieces:
            texts = ["".join(self._pieces)]
        if texts and self._meta_info and not self._calls:
            self._record_generate_reply(texts[0])
        for index, text in enumerate(texts or ()):
            sent_reason = None if self._is_select else generation.outputs.get(index, (0, None))[1]
            generation.completion(text, reason or sent_reason, index)
        if self._schema is not None and is_whole:
            outputs = generation.outputs
            record_validity(self.span, self._schema, [outputs[i] for i in sorted(outputs)])

    def _record_generate_reply(self, text: str) -> None:
        """RuntimeEndpoint reads it with urllib, out of sight of the HTTP hooks."""
        span = self.span
        if isinstance(span, RecordingSpan) and clients.REQUEST_BODY in span.body.attributes:
            span.body.set_json(clients.RESPONSE_BODY, {"text": text, "meta_info": self._meta_info})

    def _record_calls(self) -> None:
        """The last reply, and the tokens of all: a select, a retry and speculation make several."""
        record_reply(self._calls[-1])
        counts = zip(*(call.reply.usage[:3] for call in self._calls), strict=True)
        known = ([count for count in kind if count is not None] for kind in counts)
        self.generation.usage(*(sum(kind) if kind else None for kind in known))
        self.span.set({clients.REQUEST_COUNT: sum(call.attempts or 1 for call in self._calls)})

    def _record_meta_info(self) -> str | None:
        info = self._meta_info
        if not isinstance(info, Mapping):
            return None
        self.span.set({genai.RESPONSE_ID: info.get("id")})
        self.generation.usage(
            info.get("prompt_tokens"), info.get("completion_tokens"), info.get("cached_tokens")
        )
        reason = info.get("finish_reason")
        if isinstance(reason, Mapping):
            if reason.get("type") == "abort":
                self.span.fail(str(reason.get("message") or "The server aborted it."), "abort")
            reason = reason.get("type")
        return reason if isinstance(reason, str) else None
