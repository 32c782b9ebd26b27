"""Has another SGLang or vLLM server score recorded tokens, by passing them as a prompt."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sgl_otel._core.errors import Error
from sgl_otel.diagnose.reference.queries import (
    Answer,
    ReferenceFailed,
    ReferenceScores,
    Scored,
    ScoreRequest,
)
from sgl_otel.query.replay.server import ModelServer

_TOP = 20
"""The most that vLLM gives by default."""

_Row = dict[int, float]


class RemoteReference:
    def __init__(self, url: str) -> None:
        self._server = ModelServer(url)
        self.name = f"the server at {self._server.host}"
        try:
            served = self._ask("/v1/models")["data"][0]
            self._model, self._engine = served["id"], served["owned_by"]
        except (LookupError, TypeError):
            raise ReferenceFailed(f"{self.name} lists no model") from None
        if self._engine not in ("sglang", "vllm"):
            raise ReferenceFailed(f"{self.name} is neither SGLang nor vLLM, so it cannot score ids")

    def answer(self, queries: Sequence[ScoreRequest]) -> Iterator[tuple[ScoreRequest, Answer]]:
        for query in queries:
            try:
                yield query, self._score(query)
            except ReferenceFailed as error:
                yield query, error

    def _score(self, query: ScoreRequest) -> ReferenceScores:
        # A row is scored only if a token follows it.
        ids, count = [*query.ids, query.ids[-1]], len(query.wanted)
        try:
            score = self._sglang if self._engine == "sglang" else self._vllm
            rows = score(ids, count)[-count:]
            best = [sorted(row, key=row.__getitem__, reverse=True)[:_TOP] for row in rows]
            pairs = zip(rows, query.wanted.tolist(), best, strict=True)
            found = [([r.get(t, np.nan) for t in w], b, [r[t] for t in b]) for r, w, b in pairs]
            logprobs, top_ids, top_logprobs = map(np.array, zip(*found, strict=True))
            return ReferenceScores(Scored(logprobs, top_ids, top_logprobs))
        except (LookupError, TypeError, ValueError, AttributeError):
            raise ReferenceFailed(f"{self.name} did not give the prompt's logprobs") from None

    def _sglang(self, ids: list[int], count: int) -> list[_Row]:
        body = {
            "input_ids": ids,
            "sampling_params": {"max_new_tokens": 1, "temperature": 0},
            "return_logprob": True,
            "logprob_start_len": len(ids) - count - 1,
            "top_logprobs_num": _TOP,
        }
        rows = self._ask("/generate", body)["meta_info"]["input_top_logprobs"]
        return [{token: logprob for logprob, token, *_ in row or ()} for row in rows]

    def _vllm(self, ids: list[int], _: int) -> list[_Row]:
        body = {"model": self._model, "prompt": ids, "max_tokens": 1, "prompt_logprobs": _TOP}
        rows = self._ask("/v1/completions", body)["choices"][0]["prompt_logprobs"]
        return [{int(token): each["logprob"] for token, each in row.items()} for row in rows[1:]]

    def _ask(self, path: str, body: Any = None) -> Any:
        try:
            reply = self._server.send(path, body)
            if reply.status_code == 200:
                return reply.json()
        except Error as error:
            raise ReferenceFailed(str(error)) from None
        except ValueError:
            raise ReferenceFailed(f"{self.name} answered {path} with no JSON") from None
        said = " ".join(reply.text[:200].split())
        raise ReferenceFailed(f"{self.name} answered {path} with {reply.status_code}: {said}")
