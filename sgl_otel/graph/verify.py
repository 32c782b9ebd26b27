"""Runs served requests again in transformers, and compares the server's taps with that run."""

from __future__ import annotations

import inspect
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from sgl_otel._core.errors import require
from sgl_otel.dumps import Comparison, DumpError
from sgl_otel.dumps.compare import compare_runs
from sgl_otel.dumps.compare.matching import match_taps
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
_CHUNK = 128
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
    progress: Progress = lambda _: None,
) -> Comparison:
    """A is transformers, in the served dtype, and B is the server."""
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
    model, notes = _load(name, revision, info, trust_remote_code, device)
    with tempfile.TemporaryDirectory(prefix="sgl-otel-verify-") as folder:
        reference = _Reference(model, requests, folder, progress)
        reference.select(taps, info)
        plain = reference.run(info.dtype or "its own dtype")
        progress("Comparing")
        found = compare_runs(plain, served, root=root)
        if found.first_divergence and found.first_divergence.reason == "values":
            # Some models amplify rounding, in any engine. A wider run shows by how much.
            wide = torch.float64 if model.dtype == torch.float32 else torch.float32
            try:
                with _computing_in(model, wide):
                    exact = reference.run(f"{str(wide).removeprefix('torch.')}, to rule out noise")
            except RuntimeError as error:
                notes.append(f"the model's own noise was not measured: {_first_line(error)}")
            else:
                noise = {e.key: e.median for e in compare_runs(exact, plain).errors}
                found = compare_runs(plain, served, root=root, known_noise=noise)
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
    )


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
        if (
            missing := next((p for p in range(sequence.end) if p not in sequence.ids), None)
        ) is not None:
            raise DumpError(
                f"the token at position {missing} of request {sequence.request} was not recorded, "
                "since its step was not saved: send the request again, with "
                "SGLANG_GRAPH_DEBUG_WAIT=1 and without SGLANG_GRAPH_DEBUG_STEPS or _EVERY"
            )
    return known


def _load(
    name: str, revision: str | None, served: ModelInfo, trust_remote_code: bool, device: str
) -> tuple[Any, list[str]]:
    transformers = require("transformers", "all")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options = {"revision": revision, "trust_remote_code": trust_remote_code}
    name, notes = os.path.expanduser(name), []
    try:
        config = transformers.AutoConfig.from_pretrained(name, **options)
        text = config.get_text_config()
        if served.layers and served.layers < getattr(text, "num_hidden_layers", 0):
            notes.append(f"only the first {served.layers} layers were run, as on the server")
            if getattr(text, "layer_types", None):
                text.layer_types = text.layer_types[: served.layers]
            text.num_hidden_layers = served.layers
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=served.dtype or "auto", **options
        ).to(device)
    except Exception as error:  # each checkpoint format and device has errors of its own
        advice = "give --model the checkpoint's name or folder on this machine"
        if "trust_remote_code" in str(error):
            advice = "it has code of its own, which runs only with --trust-remote-code"
        raise DumpError(f"cannot load {name} ({_first_line(error)}): {advice}") from None
    if config.model_type not in LLAMA_FAMILY:
        notes.append(f"{config.model_type} is outside the Llama family: taps were matched by name")
    return model.eval(), notes


@dataclass
class _Reference:
    model: Any
    requests: list[TokenSequence]
    folder: str
    progress: Progress
    options: Options = _UNLIMITED

    def select(self, served: dict[str, Tap], info: ModelInfo) -> None:
        """Tap every module for one token, and keep the taps that the server's have a use for."""
        size = self.model.get_input_embeddings().num_embeddings
        if (highest := max(max(each.ids.values()) for each in self.requests)) >= size:
            raise DumpError(
                f"the request has token {highest}, and {self.model.name_or_path} has only {size}: "
                "give --model the checkpoint that was served"
            )
        with self._recording() as location:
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

    def run(self, label: str) -> str:
        """Feed each request its recorded tokens, and return the run's folder."""
        done, total = 0, sum(request.end for request in self.requests)
        with self._recording() as location:
            for number, request in enumerate(self.requests):
                cache = None
                for start in range(0, request.end, _CHUNK):
                    self.progress(f"Running transformers in {label}: {done} of {total} tokens")
                    positions = range(start, min(start + _CHUNK, request.end))
                    ids = [request.ids[position] for position in positions]
                    # The server has no logits for the prompt, but for its last token.
                    keep = 0 if positions.stop > request.first_output else 1
                    cache = self._forward(str(number), ids, start, cache, keep)
                    done += len(ids)
        return location

    def _forward(self, request: str, ids: list[int], start: int, cache: Any, keep: int) -> Any:
        parameters = inspect.signature(self.model.forward).parameters
        keyword = "cache" if "cache" in parameters else "past_key_values"
        options = {keyword: cache} | (
            {"logits_to_keep": keep} if "logits_to_keep" in parameters else {}
        )
        tokens = torch.tensor([ids], device=self.model.device)
        with step(
            request_ids=[request], token_ids=[ids], positions=[range(start, start + len(ids))]
        ):
            output = self.model(tokens, use_cache=True, **options)
        return output.get(keyword, output.get("past_key_values"))

    @contextmanager
    def _recording(self) -> Iterator[str]:
        owner = Recorder(replace(self.options, directory=self.folder))
        try:
            with torch.no_grad(), watch(self.model, "**"), recording_to(owner):
                yield owner.writer.store.location
        finally:
            owner.close()


@contextmanager
def _computing_in(model: torch.nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Widen each module's weights only while it runs, so that memory does not double."""
    stored = {p: p.data for p in model.parameters() if p.is_floating_point()}

    def convert(module: torch.nn.Module, is_wide: bool) -> None:
        for parameter in filter(stored.__contains__, module.parameters(recurse=False)):
            parameter.data = stored[parameter].to(dtype) if is_wide else stored[parameter]

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda m, _: convert(m, True)))
            hooks.enter_context(module.register_forward_hook(lambda m, *_: convert(m, False)))
        yield


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
