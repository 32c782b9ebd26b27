"""The dump files of a run or of a trace, in order."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from sgl_otel.dumps.errors import DumpError
from sgl_otel.dumps.locations import Location, dropped_steps, exists, list_dumps, locate
from sgl_otel.dumps.reader import DumpReader
from sgl_otel.dumps.records import StepInfo, Tap


@dataclass(frozen=True)
class TraceDumps:
    """The dumps that one trace links to. Where others share a step, only its own rows count."""

    trace_id: str
    uris: tuple[str, ...]
    dropped: int = 0
    """Its steps that were not saved."""
    span_ids: frozenset[str] | None = None
    """If only part of the trace is meant, the spans in that part."""
    fault_not_saved: str | None = None
    """The first NaN or Inf that its spans report, if that step has no dump."""


Dumps = Location | Iterable[Location] | TraceDumps


@dataclass(frozen=True)
class DumpFile:
    location: str
    info: StepInfo
    request: str | None = None
    """The request or trace whose rows count, if others share the step."""
    inferred_rows: int | None = None
    """What its taps' shapes suggest, if the step was not told its rows."""

    def open(self) -> DumpReader:
        return DumpReader(self.location, self.request, plain=True)

    @property
    def layout(self) -> StepInfo:
        """`info`, with the inferred rows."""
        return (
            self.info if self.inferred_rows is None else replace(self.info, rows=self.inferred_rows)
        )


def dump_files(source: Dumps, root: Location | None = None) -> list[DumpFile]:
    """Every dump of a source, by step and then by rank."""
    trace = source if isinstance(source, TraceDumps) else None
    if isinstance(source, TraceDumps):
        # The disk budget may have taken some. If it took all, opening the first says so.
        source = [uri for uri in source.uris if exists(locate(uri, root))] or source.uris
    elif isinstance(source, str | os.PathLike):
        source = [source]
    found: list[DumpFile] = []
    for location in dict.fromkeys(f for part in source for f in list_dumps(locate(part, root))):
        with DumpReader(location, plain=True) as reader:
            info = reader.info if reader.info.run else replace(reader.info, step=len(found))
            request = _own_request(info, trace) if trace and reader.has_tensors else None
            rows = _infer_rows(reader.taps) if info.rows is None else None
            found.append(DumpFile(location, info, request, rows))
    if not found:
        raise DumpError("there are no dumps to read: run with SGLANG_GRAPH_DEBUG=1 first")
    # A folder of dumps may also hold a checkpoint.
    found = [file for file in found if file.info.run] or found
    return sorted(found, key=lambda file: (file.info.step, file.info.rank))


def missing_steps(source: Dumps, files: Sequence[DumpFile]) -> int:
    """How many of a source's steps were never saved, or have been deleted since."""
    if isinstance(source, TraceDumps):
        return source.dropped + max(0, len(set(source.uris)) - len(files))
    if len(files) == 1 and str(source).endswith(os.path.basename(files[0].location)):
        return 0  # one file was asked for
    is_folder, missing = isinstance(source, str | os.PathLike), 0
    for run in {file.info.run for file in files} - {""}:
        own = [file for file in files if file.info.run == run]
        # No header can tell of the steps that were lost at the run's end.
        missing += max(*(file.info.dropped for file in own), dropped_steps(own[-1].location))
        missing += max(0, max(file.info.saved for file in own) + 1 - len(own)) if is_folder else 0
    return missing


def _own_request(info: StepInfo, trace: TraceDumps) -> str | None:
    own = [request for request in info.requests if request.trace_id == trace.trace_id]
    name = trace.trace_id
    if trace.span_ids is not None:
        chosen = [request for request in own if request.span_id in trace.span_ids]
        if len(chosen) == 1:
            own, name = chosen, chosen[0].id
    return name if len(own) < len(info.requests) and info.locates(name) else None


def _infer_rows(taps: Mapping[str, Tap]) -> int | None:
    """The commonest first dimension, or first two where most taps are `[batch, tokens, hidden]`."""
    grids = Counter(tap.shape[0] * tap.shape[1] for tap in taps.values() if len(tap.shape) == 3)
    if grids.total() > 2 * sum(len(tap.shape) == 2 for tap in taps.values()):
        return grids.most_common(1)[0][0]
    sizes = Counter(tap.shape[0] for tap in taps.values() if tap.shape)
    return sizes.most_common(1)[0][0] if sizes else None
