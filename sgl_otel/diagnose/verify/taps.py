"""Runs served requests again in transformers, and compares the server's taps with that run."""

import inspect
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from sgl_otel.diagnose.record import Record
from sgl_otel.diagnose.reference import routers
from sgl_otel.diagnose.reference.arithmetic import computing_in
from sgl_otel.diagnose.reference.loading import check_tokens, first_line, load_model
from sgl_otel.diagnose.reference.queries import Precision, ReferenceFailed
from sgl_otel.diagnose.verify.samples import check_samples
from sgl_otel.dumps import Comparison, DumpError
from sgl_otel.dumps.compare import Rounded, compare_runs
from sgl_otel.dumps.compare.matching import match_taps
from sgl_otel.dumps.dtypes import DTYPES
from sgl_otel.dumps.header import decode_model
from sgl_otel.dumps.locations import Location
from sgl_otel.dumps.records import ModelInfo, Tap
from sgl_otel.dumps.series import DumpFile, Dumps, dump_files
from sgl_otel.dumps.tokens import TokenSequence, join_ranks, sequences
from sgl_otel.graph.compare import recording_to
from sgl_otel.graph.options import Options
from sgl_otel.graph.step.recorder import Recorder
from sgl_otel.graph.step.scope import step
from sgl_otel.graph.taps.watch import watch

LLAMA_FAMILY = ("llama", "mistral", "qwen2", "qwen3")
REFERENCE = "transformers"
_CHUNK = 256
"""Tokens in one step of the reference, which bounds its memory."""
_UNLIMITED = Options(wait=True, arena_bytes=4 << 30, disk_bytes=1 << 50)

Progress = Callable[[str], None]


def verify(
    served: Dumps,
    *,
    checkpoint: str | None = None,
    trust_remote_code: bool = False,
    device: str = "cpu",
    root: Location | None = None,
    records: Sequence[Record] = (),
    progress: Progress = lambda _: None,
) -> Comparison:
    """A is transformers, in a wider dtype than the server's, and B is the server.

    `records` give the parameters by which the sampled tokens are judged.
    """
    files = dump_files(served, root)
    requests, info = _requests(files), decode_model(files[0].info)
    taps: dict[str, Tap] = {}
    for file in (*files[: info.ranks], *files[-info.ranks :]):
        with file.open() as reader:
            if not reader.has_tensors:
                raise reader.no_tensors()
            taps |= reader.taps
    if not (name := checkpoint or info.checkpoint):
        raise DumpError("the dumps do not name their checkpoint: give it with --model")
    progress(f"Loading {name}")
    revision = None if checkpoint else info.revision
    model = load_model(name, revision, trust_remote_code=trust_remote_code)
    dtype = info.dtype or _dtype_of(taps)
    precision = Precision.declared(
        dtype, info.quantization, info.kv_cache_dtype, model.config.to_dict()
    )
    exact = Precision("float64" if precision.dtype == "float32" else "float32")
    with tempfile.TemporaryDirectory(prefix="sgl-otel-verify-") as folder:
        reference = _Reference(model, requests, folder, device, progress)
        reference.select(taps, info)
        wide, choices = reference.run(exact, exact.dtype)
        narrow, other_choices = reference.run(precision, f"{precision.dtype}, to measure its noise")
        margins = {
            (number, layer): margin
            for number, both in enumerate(zip(choices, other_choices, strict=True))
            for layer, margin in routers.margins(*both).items()
        }
        progress("Comparing")
        found = compare_runs(wide, served, root, rounded=Rounded(narrow, margins))
    notes = [f"the noise includes {precision}"] if precision.is_quantized else []
    if model.config.model_type not in LLAMA_FAMILY:
        notes.append(
            f"{model.config.model_type} is outside the Llama family: taps were matched by name"
        )
    faults = list(found.faults)
    for finding in check_samples(join_ranks(files), requests, records):
        if finding.verdict == "fault":
            faults.append(f"the sampler is at fault: {finding.summary.removesuffix('.')}")
        else:
            notes.append(f"sampler: {finding.summary}")
    own = [reason for reason in found.not_compared if not reason.endswith("only A has it")]
    return replace(
        found,
        divergences=tuple(replace(each, a=REFERENCE) for each in found.divergences),
        only_in_a=(),
        only_in_b=(),
        steps_only_in_a=(),
        frozen=(),
        not_compared=(*own, *(f"{key}: only B has it" for key in found.only_in_b)),
        notes=(*notes, *found.notes),
        coverage=replace(found.coverage, against=f"{name} in {REFERENCE}"),
        faults=tuple(faults),
    )


def _dtype_of(taps: dict[str, Tap]) -> str | None:
    layered = (DTYPES[tap.dtype] for tap in taps.values() if tap.layer is not None)
    return next((dtype.name for dtype in layered if dtype.rounding), None)


def _requests(files: list[DumpFile]) -> list[TokenSequence]:
    found = sequences(join_ranks(files))
    if not (known := [sequence for sequence in found if sequence.ids]):
        raise DumpError(
            "the request's token ids were not recorded. They count as text, so they are left out "
            "with content capture off or a redact callback, and dumps of format 1 have none: send "
            "the request again, to a server without a redact callback on which "
            "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT is unset"
        )
    for sequence in known:
        if sequence.adapter or sequence.has_media:
            what = f"the adapter {sequence.adapter}" if sequence.adapter else "an image or a sound"
            raise DumpError(
                f"request {sequence.request} ran with {what}, which the reference lacks: verify a "
                "request of plain text to the base model, or use `dump diff` with a good server"
            )
        if (
            missing := next((p for p in range(sequence.end) if p not in sequence.ids), None)
        ) is not None:
            raise DumpError(
                f"the token at position {missing} of request {sequence.request} was not recorded, "
                "since its step was not saved: send the request again, with "
                "SGLANG_GRAPH_DEBUG_WAIT=1 and without SGLANG_GRAPH_DEBUG_STEPS or _EVERY"
            )
    return known


@dataclass
class _Reference:
    model: Any
    requests: list[TokenSequence]
    folder: str
    device: str
    progress: Progress
    options: Options = _UNLIMITED

    def select(self, served: dict[str, Tap], info: ModelInfo) -> None:
        """Tap every module for one token, and keep the taps that the server's have a use for."""
        for request in self.requests:
            check_tokens(self.model, max(request.ids.values()), request.end)
        with self._recording(Precision("float32")) as location:
            self._forward("", [0], 0, None, 0)
        (file,) = dump_files(location)
        with file.open() as reader:
            matches = match_taps(reader.taps, decode_model(file.info), served, info).matches
            needed = [reader.taps[key] for match in matches for keys in match.a for key in keys]
        if not needed:
            raise DumpError(
                f"no tap of the server's, such as {next(iter(served))}, matches a module of "
                f"{self.model.name_or_path}: tap 'model.layers.*,model.layers.*.*,logits_processor'"
            )
        layers = sorted({tap.layer for tap in needed if tap.layer is not None})
        self.options = replace(
            self.options,
            names=tuple({tap.name for tap in needed}),
            layers=tuple((layer, layer) for layer in layers),
        )

    def run(self, precision: Precision, label: str) -> tuple[str, list[routers.Choices]]:
        """Feed each request its recorded tokens. Returns the folder, and each step's routing."""
        done, total, choices = 0, sum(request.end for request in self.requests), []
        with self._recording(precision) as location:
            for number, request in enumerate(self.requests):
                cache, size = None, _CHUNK if self._has_plain_cache else request.end
                for start in range(0, request.end, size):
                    self.progress(f"Running transformers in {label}: {done} of {total} tokens")
                    positions = range(start, min(start + size, request.end))
                    ids = [request.ids[position] for position in positions]
                    # The server has no logits for the prompt, but for its last token.
                    keep = 0 if positions.stop >= request.first_output else 1
                    with routers.noting_choices(self.model) as made:
                        cache = self._forward(str(number), ids, start, cache, keep)
                    choices.append(made)
                    done += len(ids)
        return location, choices

    @property
    def _has_plain_cache(self) -> bool:
        """transformers does not always carry a recurrent state from one chunk to the next."""
        kinds = getattr(self.model.config.get_text_config(), "layer_types", None) or ()
        is_attention = set(kinds) <= {"full_attention", "sliding_attention"}
        return is_attention and not getattr(self.model, "_is_stateful", False)

    def _forward(self, request: str, ids: list[int], start: int, cache: Any, keep: int) -> Any:
        parameters = inspect.signature(self.model.forward).parameters
        keyword = "cache" if "cache" in parameters else "past_key_values"
        options = {keyword: cache} | (
            {"logits_to_keep": keep} if "logits_to_keep" in parameters else {}
        )
        tokens = torch.tensor([ids], device=self.device)
        with step(
            request_ids=[request], token_ids=[ids], positions=[range(start, start + len(ids))]
        ):
            output = self.model(tokens, use_cache=self._has_plain_cache, **options)
        return output.get(keyword, output.get("past_key_values"))

    @contextmanager
    def _recording(self, precision: Precision) -> Iterator[str]:
        owner = Recorder(replace(self.options, directory=self.folder))
        try:
            with (
                computing_in(self.model, precision, self.device),
                watch(self.model, "**"),
                recording_to(owner),
            ):
                yield owner.writer.store.location
        except RuntimeError as error:
            raise ReferenceFailed(f"transformers could not run it ({first_line(error)})") from None
        finally:
            owner.close()
