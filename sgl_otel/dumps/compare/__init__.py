"""Compares two runs, and names the first tap at which they differ by more than noise.

`pairing` lines up the rows and `matching` the taps. `table` reads them through `values` and
reduces them with `measure`. `judge` then decides from those errors alone.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from sgl_otel._core.errors import SettingError
from sgl_otel.dumps.compare.judge.noise import RunConditions
from sgl_otel.dumps.compare.judge.rules import TapFault
from sgl_otel.dumps.compare.judge.taps import (
    consequences,
    find_faults,
    noise_levels,
    related_taps,
)
from sgl_otel.dumps.compare.judge.windows import median
from sgl_otel.dumps.compare.measure import RowErrors
from sgl_otel.dumps.compare.pairing import Pairing, pair
from sgl_otel.dumps.compare.results import Comparison, Coverage, Divergence, TapError
from sgl_otel.dumps.compare.table import ErrorTable
from sgl_otel.dumps.dtypes import DTYPES, Array
from sgl_otel.dumps.header import decode_model
from sgl_otel.dumps.locations import Location
from sgl_otel.dumps.series import DumpFile, Dumps, TraceDumps, dump_files, missing_steps

_FEW_ROWS = 8


@dataclass(frozen=True)
class Rounded:
    """A second run of a reference, in the served precision, which measures its noise."""

    dumps: Dumps
    margins: Mapping[tuple[int, int], Array]
    """By step and layer, each row's `RowErrors.margin`."""


def diff(
    a: Dumps,
    b: Dumps,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    root: Location | None = None,
) -> Comparison:
    """Compare B with the reference A, holding one tensor of each in memory at a time.

    Each side is a dump, a folder of dumps, a plain safetensors file or a list of those, as paths or
    URIs. A tap diverges where its error jumps above the noise of the taps before it. Given `rtol`
    or `atol`, it diverges where a value differs by more than `atol + rtol * |a|`.
    """
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not 0 <= value < math.inf:
            raise SettingError(f"{name}={value!r} is no tolerance: use a number from 0 up")
    return compare_runs(a, b, root, rtol=rtol, atol=atol)


def compare_runs(
    a: Dumps,
    b: Dumps,
    root: Location | None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    rounded: Rounded | None = None,
) -> Comparison:
    files_a, files_b = dump_files(a, root), dump_files(b, root)
    in_order = isinstance(a, TraceDumps) or isinstance(b, TraceDumps)
    pairing = pair(files_a, files_b, in_order=in_order)
    table = ErrorTable(pairing.pairs, rtol, atol)
    if rounded:
        _measure_noise(table, files_a, rounded)
    taps = related_taps(table.taps)
    for errors in table.taps:
        if errors not in taps:
            table.not_compared[errors.tap.key] = "the sides hold different quantities in it"
    conditions = _conditions(table, files_a[0], files_b[0])
    causes = [] if table.by_element else find_faults(taps, conditions)
    findings = [each for cause in causes for each in (cause, *consequences(taps, cause))]
    if table.by_element:
        findings = list(_outside_tolerance(taps))
    levels = noise_levels(taps, conditions, min((cause.tap for cause in causes), default=None))
    compared = {errors.tap.key for errors in taps}
    layers_a, layers_b = (decode_model(files[0].info).layers for files in (files_a, files_b))
    lost = lost_layers(layers_b, layers_a, *(("the server", "the reference") if rounded else "BA"))
    # A reference has every layer. Between two runs, the user chose how far to look.
    last = (layers_a or 0) - 1 if rounded else table.last_layer
    is_short = _last_layer(taps) < last and not any(errors.logits for errors in taps)
    return Comparison(
        steps=len(pairing.pairs),
        taps=table.tensors if taps else 0,
        diverging_steps=len({pair for found in findings for pair in table.pair_of[found.rows]}),
        divergences=tuple(_divergences(table, taps, findings)),
        only_in_a=tuple(table.only_a),
        only_in_b=tuple(table.only_b),
        steps_only_in_a=tuple(pairing.only_a),
        steps_only_in_b=tuple(pairing.only_b),
        frozen=tuple(dict.fromkeys(table.changes.frozen())),
        skipped=tuple(table.skipped),
        errors=tuple(_summarise(*each, causes[:1]) for each in zip(taps, levels, strict=True)),
        paired_by=pairing.by,
        rows=sum(len(each.rows_b) for each in pairing.pairs),
        partings=tuple(pairing.partings),
        not_compared=tuple(
            f"{key}: {reason}" for key, reason in table.not_compared.items() if key not in compared
        ),
        dropped=missing_steps(a, files_a) + missing_steps(b, files_b),
        statistics_only=bool(table.statistics),
        notes=(*pairing.notes, *(() if findings else _blind_spots(taps, conditions))),
        coverage=_coverage(a, layers_a or layers_b, pairing, taps),
        faults=(lost,) if lost else (),
        doubts=("neither the last layer nor the logits were compared",) * is_short,
        shared_nan=tuple(errors.tap.key for errors in taps if errors.has_shared_nan),
    )


def _measure_noise(table: ErrorTable, exact: list[DumpFile], rounded: Rounded) -> None:
    own = ErrorTable(pair(exact, dump_files(rounded.dumps), in_order=False).pairs)
    places, rows = {row: at for at, row in enumerate(own.rows_of_a())}, table.rows_of_a()
    columns = [places[row] for row in rows]
    by_key = {errors.tap.key: errors for errors in own.taps}
    for errors in table.taps:
        sources = [by_key[key] for key in errors.sources if key in by_key]
        unknown = np.full(len(columns), np.nan)
        noise = np.fmax.reduce([unknown, *(each.relative[columns] for each in sources)])
        if not np.isfinite(noise).any():
            continue
        errors.noise = np.where(np.isinf(noise), np.nan, noise)
        if errors.logits and sources[0].logits:
            errors.logits.noise = sources[0].logits.top[columns]
        if (layer := errors.tap.layer) is not None and (rows[0][0], layer) in rounded.margins:
            errors.margin = np.array([rounded.margins[step, layer][row] for step, row in rows])


def lost_layers(ran: int | None, expected: int | None, who: str, against: str) -> str | None:
    if ran and expected and ran != expected:
        return f"{who} ran {ran} layers, and {against} has {expected}"
    return None


def _last_layer(taps: list[RowErrors]) -> int:
    return max((errors.tap.layer for errors in taps if errors.tap.layer is not None), default=-1)


def _coverage(a: Dumps, layers: int | None, pairing: Pairing, taps: list[RowErrors]) -> Coverage:
    against = f"{len(a)} files" if isinstance(a, list | tuple) else str(a)
    return Coverage(
        against=f"trace {a.trace_id}" if isinstance(a, TraceDumps) else against,
        tokens=pairing.tokens,
        total_tokens=pairing.total_tokens,
        layers=len({errors.tap.layer for errors in taps} - {None}),
        total_layers=layers,
        logits=any(errors.logits for errors in taps),
    )


def _conditions(table: ErrorTable, a: DumpFile, b: DumpFile) -> RunConditions:
    models = decode_model(a.info), decode_model(b.info)
    dtypes = {model.dtype for model in models}
    shapes = (
        {
            (file.info.padded_rows or file.layout.rows, len(side))
            for side in (p.a, p.b)
            for file in side
        }
        for p in table.pairs
    )
    return RunConditions(
        steps=table.steps,
        rounding=max((d.rounding for d in DTYPES.values() if d.name in dtypes), default=0),
        layers=models[1].layers or models[0].layers,
        same_dtype=table.same_dtype,
        same_shapes=all(len(sizes) == 1 for sizes in shapes)
        and not any(errors.is_converted for errors in table.taps),
        has_experts=any(model.experts for model in models)
        or any(re.search("expert|router|moe", errors.tap.name) for errors in table.taps),
    )


def _outside_tolerance(taps: list[RowErrors]) -> Iterator[TapFault]:
    for at, errors in enumerate(taps):
        if errors.outside is not None and errors.outside.any():
            yield TapFault(at, errors.outside, 0, "a value is outside the tolerance")


def _divergences(
    table: ErrorTable, taps: list[RowErrors], findings: list[TapFault]
) -> Iterator[Divergence]:
    """Ranks run side by side, and a collective hands one's fault to all: the earliest tap leads."""
    found = []
    for finding in findings:
        for rank in np.unique(table.ranks[finding.rows]):
            rows = finding.rows & (table.ranks == rank)
            found.append((table.steps[rows].min(), finding.tap, rank, rows, finding.evidence))
    seen = set()
    for _, at, rank, rows, evidence in sorted(found, key=lambda each: each[:3]):
        if (taps[at].tap.key, rank) not in seen:
            seen.add((taps[at].tap.key, rank))
            yield table.divergence(taps[at], rows, evidence)


def _summarise(errors: RowErrors, noise: float, causes: list[TapFault]) -> TapError:
    relative, tap, is_known = errors.relative, errors.tap, ~np.isnan(errors.distance)
    wrong = relative[causes[0].rows & is_known] if causes else ()
    return TapError(
        tap.key,
        tap.name,
        tap.layer,
        errors.section,
        rows=int(is_known.sum()),
        median=median(relative),
        worst=float(np.nanmax(relative)),
        noise=noise,
        in_fault=median(np.asarray(wrong)) if len(wrong) else None,
    )


def _blind_spots(taps: list[RowErrors], conditions: RunConditions) -> Iterator[str]:
    noisy = [errors for errors in taps if np.nanmax(errors.distance) > 0]
    if len({errors.tap.name for errors in taps if errors.tap.layer is not None}) == 1 and noisy:
        yield "each layer has one tap: a small fault shows better with its attention and MLP tapped"
    if len(conditions.steps) < _FEW_ROWS and any(median(errors.relative) for errors in noisy):
        yield "there are few rows: a small fault shows better with a longer input"
    knows_routes = any(errors.margin is not None or not errors.rounding for errors in taps)
    if conditions.has_experts and noisy and not knows_routes:
        yield "noise can reroute a token: tap the routers to judge single rows of the experts too"
    if integers := next((errors for errors in noisy if not errors.rounding), None):
        yield f"the integers of {integers.tap.key} differ, in rows that already had noise"
