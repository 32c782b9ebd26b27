"""Has another SGLang or vLLM server score recorded tokens, by passing them as a prompt."""

from __future__ import annotations

from typing import Any
from urllib.parse import urlsplit

import numpy as np
import requests

from sgl_otel._core.environment import env
from sgl_otel.diagnose.reference.queries import (
    ReferenceFailed,
    ReferenceScores,
    Scored,
    ScoreRequest,
)
from sgl_otel.query.replay.server import API_KEY_VARIABLE

_TOP = 20
"""The most that vLLM gives by default."""
_TIMEOUT_S = (10, 600)

_Row = dict[int, float]


class RemoteReference:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        key = env(API_KEY_VARIABLE)
        self._auth = {"Authorization": f"Bearer {key}"} if key else {}
        self.name = f"the server at {urlsplit(url).netloc.rpartition('@')[2]}"
        try:
            served = self._ask("/v1/models")["data"][0]
            self._model, self._engine = served["id"], served["owned_by"]
        except (LookupError, TypeError):
            raise ReferenceFailed(f"{self.name} lists no model") from None
        if self._engine not in ("sglang", "vllm"):
            raise ReferenceFailed(f"{self.name} is neither SGLang nor vLLM, so it cannot score ids")

    def answer(self, query: ScoreRequest) -> ReferenceScores:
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
            reply = requests.request(
                "GET" if body is None else "POST",
                self._url + path,
                json=body,
                headers=self._auth,
                auth=lambda request: request,  # or a .netrc entry would replace the key
                timeout=_TIMEOUT_S,
                allow_redirects=False,
            )
            if reply.status_code != 200:
                raise ReferenceFailed(
                    f"{self.name} answered {path} with {reply.status_code}: {reply.text[:200]}"
                )
            return reply.json()
        except requests.RequestException as error:
            raise ReferenceFailed(f"{self.name} did not answer: {type(error).__name__}") from None
