"""Scores and answers a request on the server that `--url` names."""

from typing import Any

import msgspec

from sgl_otel import wire
from sgl_otel._core.errors import Error
from sgl_otel.diagnose.chats import for_scoring
from sgl_otel.diagnose.prompt.quotes import Occurrence
from sgl_otel.query.messages import message_parts
from sgl_otel.query.replay.server import ModelServer
from sgl_otel.wire.documents import WRONG_SHAPE


class RemoteModel:
    def __init__(self, server: ModelServer) -> None:
        self._server = server

    def ask(self, request: wire.Request) -> list[str]:
        reply = self._server.ask(request)
        if reply.error:
            raise Error(f"{self._server.host} refused the request: {reply.error.message}")
        return ["\n".join(p.text for p in message_parts(each.message)) for each in reply.choices]

    def can_score(self) -> bool:
        """SGLang and vLLM give the logprobs of text that they did not write. Others do not."""
        try:
            return self._json("/v1/models")["data"][0]["owned_by"] in ("sglang", "vllm")
        except (Error, *WRONG_SHAPE):
            return False

    def score(self, request: wire.Request, said: Occurrence) -> float:
        model = {"model": request.model} if request.model else {}
        chat = for_scoring(request)
        if "messages" in chat and (options := request.body.get("chat_template_kwargs")):
            chat["chat_template_kwargs"] = options
        try:
            prompt = self._json("/tokenize", model | chat)["tokens"]
            before, words = (self._tokens(model, text) for text in said.for_tokenizer)
            scoring = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
            ids = prompt + before + words
            choice = self._json("/v1/completions", model | scoring | {"prompt": ids})["choices"][0]
            return float(
                sum(choice["logprobs"]["token_logprobs"][len(ids) - len(words) : len(ids)])
            )
        except WRONG_SHAPE:
            raise Error(f"{self._server.host} did not give the prompt's logprobs") from None

    def _tokens(self, model: dict[str, str], text: str) -> list[int]:
        body = {**model, "prompt": text, "add_special_tokens": False}
        return self._json("/tokenize", body)["tokens"] if text else []

    def _json(self, path: str, body: object = None) -> Any:
        reply = self._server.send(path, body)
        if reply.status_code != 200:
            said = reply.text[:200]
            raise Error(f"{self._server.host} answered {path} with {reply.status_code}: {said}")
        return msgspec.json.decode(reply.content)
