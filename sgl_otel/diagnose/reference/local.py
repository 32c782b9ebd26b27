"""Scores recorded tokens with transformers, exactly and in the served precision."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from sgl_otel._core.logprobs import TOP
from sgl_otel.diagnose.reference import routers
from sgl_otel.diagnose.reference.arithmetic import computing_in
from sgl_otel.diagnose.reference.loading import check_tokens, first_line
from sgl_otel.diagnose.reference.queries import (
    Answer,
    Precision,
    ReferenceFailed,
    ReferenceScores,
    Scored,
    ScoreRequest,
)
from sgl_otel.dumps.dtypes import Array
from sgl_otel.dumps.fingerprint import COLUMNS, Block, ProjectedTap, find_blocks, project

EXACT = Precision("float32")
_BATCH_TOKENS = 1024
_LOGITS = 1 << 26
"""How many are held at once."""


def answer(
    model: Any, queries: Sequence[ScoreRequest], progress: Callable[[str], None]
) -> Iterator[tuple[ScoreRequest, Answer]]:
    """Requests of about one length share a pass, which reads each weight once."""
    runnable = []
    for query in queries:
        try:
            check_tokens(model, max(query.ids), len(query.ids))
            runnable.append(query)
        except ReferenceFailed as error:
            yield query, error
    done = 0
    for batch in _batches(runnable):
        if len(runnable) > 1:
            progress(f"Running the reference: request {done + 1} of {len(runnable)}")
        done += len(batch)
        try:
            yield from zip(batch, _answer_batch(model, batch), strict=True)
        except Exception as error:  # a model's code may raise anything
            failure = ReferenceFailed(f"transformers could not run it ({first_line(error)})")
            yield from ((query, failure) for query in batch)


def _batches(queries: list[ScoreRequest]) -> Iterator[list[ScoreRequest]]:
    by_precision: dict[Precision, list[ScoreRequest]] = defaultdict(list)
    for query in sorted(queries, key=lambda query: len(query.ids)):
        by_precision[query.precision].append(query)
    for same in by_precision.values():
        batch: list[ScoreRequest] = []
        for query in same:
            padded = len(query.ids) * (len(batch) + 1)
            if batch and (padded > _BATCH_TOKENS or len(query.ids) > 1.3 * len(batch[0].ids) + 8):
                yield batch
                batch = []
            batch.append(query)
        yield batch


def _answer_batch(model: Any, batch: list[ScoreRequest]) -> list[ReferenceScores]:
    precision = batch[0].precision
    exact, choices = _Pass(model, batch).run(EXACT)
    rounded: Sequence[Scored | None] = [None] * len(batch)
    rerouted, margins = rounded, {}  # None for each, unless they are run
    if precision.dtype != EXACT.dtype or precision.is_quantized:
        rounded, other_choices = _Pass(model, batch).run(precision)
        margins = routers.margins(choices, other_choices)
        if margins:
            barred = routers.close_calls(choices, other_choices)
            rerouted, _ = _Pass(model, batch).run(precision, barred)
    return [
        ReferenceScores(
            exact[row],
            rounded[row],
            rerouted[row],
            {layer: each.reshape(len(batch), -1)[row] for layer, each in margins.items()},
            routers.has_experts(model),
            getattr(model.config.get_text_config(), "num_hidden_layers", None),
        )
        for row in range(len(batch))
    ]


class _Pass:
    """One forward pass with no cache, since transformers' caches have had faults of their own."""

    def __init__(self, model: Any, batch: list[ScoreRequest]) -> None:
        self._model, self._batch = model, batch
        self._head = model.get_output_embeddings()
        self._projections: list[dict[ProjectedTap, Array]] = [{} for _ in batch]
        self._norms: list[dict[ProjectedTap, Array]] = [{} for _ in batch]
        self._hidden: list[torch.Tensor] = []
        """The head's inputs that are still to be scored, in slices."""

    def run(
        self, precision: Precision, barred: Mapping[int, list[Array]] | None = None
    ) -> tuple[list[Scored], routers.Choices]:
        longest = max(len(query.ids) for query in self._batch)
        # Padding on the right needs no mask: no token sees those after it.
        ids = torch.tensor([[*q.ids, *[0] * (longest - len(q.ids))] for q in self._batch])
        wanted = np.concatenate([query.wanted for query in self._batch])
        with computing_in(self._model, precision), self._head.register_forward_pre_hook(self._rows):
            with self._tapping(), routers.noting_choices(self._model, barred) as choices:
                parts = [self._score(ids, wanted)]
            while self._hidden:
                # Models scale or cap their logits after the head, so it cannot be called alone.
                parts.append(self._score(ids[:1, :1], wanted[sum(len(p[0]) for p in parts) :]))
        ends = np.cumsum([len(query.wanted) for query in self._batch])[:-1]
        columns = (np.split(np.concatenate(each), ends) for each in zip(*parts, strict=True))
        rows = zip(*columns, self._projections, self._norms, strict=True)
        return [Scored(*each) for each in rows], choices

    def _rows(self, head: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        if not self._hidden:
            rows = [
                hidden[len(query.ids) - len(query.wanted) : len(query.ids)]
                for hidden, query in zip(inputs[0], self._batch, strict=True)
            ]
            self._hidden = list(torch.split(torch.cat(rows), max(_LOGITS // len(head.weight), 1)))
        return self._hidden.pop(0)[None]

    def _score(self, ids: torch.Tensor, wanted: Array) -> tuple[Array, Array, Array]:
        logprobs = self._model(ids, use_cache=False).logits[0].float().log_softmax(-1)
        tokens, size = torch.from_numpy(wanted[: len(logprobs)]), logprobs.shape[1]
        found = logprobs.gather(1, tokens.clamp(0, size - 1)).masked_fill(tokens >= size, -np.inf)
        top = logprobs.topk(TOP)
        return found.numpy(), top.indices.numpy(), top.values.numpy()

    def _tapping(self) -> ExitStack:
        hooks, blocks = ExitStack(), find_blocks(self._model.named_modules())
        for tap in dict.fromkeys(tap for query in self._batch for tap in query.taps):
            if (module := _module_of(tap, blocks, self._model)) is not None:
                hooks.enter_context(module.register_forward_hook(partial(self._project, tap)))
        return hooks

    def _project(self, tap: ProjectedTap, _: object, __: object, output: Any) -> None:
        tensor = next(leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor))
        longest, width = max(len(query.ids) for query in self._batch), tensor.shape[-1]
        if tensor.numel() != len(self._batch) * longest * width or width % tap.width:
            return
        for row, query in enumerate(self._batch):
            values = tensor.reshape(-1, longest, width)[row, list(query.positions)].float().numpy()
            self._projections[row][tap] = project(values, tap.width)
            self._norms[row][tap] = np.linalg.norm(values, axis=1) * _GAIN


_GAIN = float(np.linalg.norm(project(np.eye(1, COLUMNS))))
"""By how much a projection changes a row's length, on average."""


def _module_of(tap: ProjectedTap, blocks: list[Block], model: Any) -> Any:
    """Engines name their modules differently, so a block is found by its role."""
    name = tap.name.removesuffix(".0").removesuffix("output").removesuffix(".")
    if tap.role is not None:
        same = [block for block in blocks if (block.layer, block.role) == (tap.layer, tap.role)]
        named = [block for block in same if block.path.endswith(f".{name}")]
        return (named or same)[0].module if len(named or same) == 1 else None
    inside = next((block for block in blocks if block.layer == tap.layer), None)
    if inside is None or tap.layer is None or "output" not in tap.name:
        return None
    layer = f"{inside.path}.".partition(f".{tap.layer}.")[0] + f".{tap.layer}"
    return dict(model.named_modules()).get(f"{layer}.{name}".removesuffix("."))
