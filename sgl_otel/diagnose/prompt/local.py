"""Scores and answers a request with a checkpoint on this machine, through transformers."""

import copy
import inspect
import os
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoTokenizer, DynamicCache
from transformers.cache_utils import DynamicLayer

from sgl_otel import wire
from sgl_otel._core.errors import Error
from sgl_otel.diagnose.chats import for_scoring
from sgl_otel.diagnose.prompt.quotes import Occurrence
from sgl_otel.diagnose.reference.loading import check_tokens, load_model
from sgl_otel.diagnose.templates.comparison import as_engines_pass_it
from sgl_otel.diagnose.wording import first_difference

_MOST_PARAMETERS_IN_FLOAT32 = 2e9
"""Few CPUs are fast in 16 bits, but a larger model would not fit in 32."""


class LocalModel:
    def __init__(self, name: str, answer_tokens: int) -> None:
        self._name, self._answer_tokens = name, answer_tokens
        self._model = load_model(name)
        if self._model.num_parameters() < _MOST_PARAMETERS_IN_FLOAT32:
            self._model.float()
        self._tokenizer = AutoTokenizer.from_pretrained(os.path.expanduser(name))
        is_renamed = "cache" in inspect.signature(self._model.forward).parameters  # since 5.27
        self._cache_name = "cache" if is_renamed else "past_key_values"
        self._longest: list[tuple[list[int], Any]] = []

    @torch.inference_mode()
    def score(self, request: wire.Request, said: Occurrence) -> float:
        before, words = (self._encode(text) for text in said.for_tokenizer)
        ids = self._prompt_ids(request) + before + words
        cache = self._cache_of(ids[: -len(words) - 1])
        new = torch.tensor([ids[cache.get_seq_length() :]])
        output = self._model(new, logits_to_keep=len(words) + 1, **{self._cache_name: cache})
        self._keep(ids, cache)
        logprobs = output.logits[0, -len(words) - 1 : -1].float().log_softmax(-1)
        return float(logprobs[range(len(words)), words].sum())

    @torch.inference_mode()
    def ask(self, request: wire.Request) -> list[str]:
        """The greedy answer."""
        ids = self._prompt_ids(request)
        cache = self._cache_of(ids[:-1])
        output = self._model.generate(
            torch.tensor([ids]),
            attention_mask=torch.ones(1, len(ids), dtype=torch.long),
            do_sample=False,
            max_new_tokens=self._answer_tokens,
            **{self._cache_name: cache},
        )
        self._keep(output[0, :-1].tolist(), cache)
        return [self._tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)]

    def _prompt_ids(self, request: wire.Request) -> list[int]:
        chat = for_scoring(request)
        if "prompt" in chat:
            ids: list[int] = self._tokenizer.encode(chat["prompt"])
        else:
            messages = list(map(as_engines_pass_it, chat["messages"]))
            try:
                text = self._tokenizer.apply_chat_template(
                    messages, chat.get("tools"), tokenize=False, add_generation_prompt=True
                )
            except (TemplateError, ValueError) as error:
                raise Error(f"{self._name} cannot take this conversation: {error}") from None
            ids = self._encode(text)
        check_tokens(self._model, max(ids), len(ids) + self._answer_tokens)
        return ids

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _cache_of(self, ids: list[int]) -> Any:
        """As much of the start of these tokens as an earlier pass has computed."""
        shared = [(first_difference(ids, old), cache) for old, cache in self._longest]
        length, cache = max(shared, key=lambda each: each[0], default=(0, None))
        if cache is None or not length:
            return DynamicCache(config=self._model.config)
        cache = copy.deepcopy(cache)
        cache.crop(length - cache.get_seq_length())
        return cache

    def _keep(self, ids: list[int], cache: Any) -> None:
        if all(type(layer) is DynamicLayer for layer in cache.layers):  # Others cannot be cut.
            self._longest = sorted([*self._longest, (ids, cache)], key=lambda e: len(e[0]))[-3:]
