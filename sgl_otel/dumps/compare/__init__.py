"""Compares two runs, and names the first tap at which they differ by more than noise.

`pairing` lines up the rows and `matching` the taps. `tally` reads them through `values` and
reduces them with `measure`. `judge` then decides from those errors alone.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from sgl_otel._core.errors import SettingError
from sgl_otel.dumps.compare.judge import (
    Conditions,
    Finding,
    consequences,
    find_faults,
    median,
    noise_levels,
)
from sgl_otel.dumps.compare.measure import RowErrors
from sgl_otel.dumps.compare.pairing import pair
from sgl_otel.dumps.compare.results import Comparison, Divergence, TapError
from sgl_otel.dumps.compare.tally import Tally
from sgl_otel.dumps.dtypes import DTYPES
from sgl_otel.dumps.header import decode_model
from sgl_otel.dumps.locations import Location, dropped_steps
from sgl_otel.dumps.series import DumpFile, Dumps, TraceDumps, dump_files

_UNRELATED, _RELATED = 0.3, 0.1
"""Median errors above which two tensors are different quantities, and below which they are one."""
_FEW_ROWS = 8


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
    return compare_runs(a, b, rtol=rtol, atol=atol, root=root)


def compare_runs(
    a: Dumps,
    b: Dumps,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    root: Location | None = None,
    known_noise: Mapping[str, float] | None = None,
) -> Comparison:
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not 0 <= value < math.inf:
            raise SettingError(f"{name}={value!r} is no tolerance: use a number from 0 up")
    files_a, files_b = dump_files(a, root), dump_files(b, root)
    in_order = isinstance(a, TraceDumps) or isinstance(b, TraceDumps)
    pairing = pair(files_a, files_b, in_order=in_order)
    tally = Tally(pairing.pairs, rtol, atol)
    taps = _without_unrelated(tally)
    conditions = _conditions(tally, files_a[0], files_b[0], known_noise or {})
    causes = [] if tally.by_element else find_faults(taps, conditions)
    findings = [each for cause in causes for each in (cause, *consequences(taps, cause))]
    if tally.by_element:
        findings = list(_outside_tolerance(taps))
    levels = noise_levels(taps, conditions, min((cause.tap for cause in causes), default=None))
    compared = {errors.tap.key for errors in taps}
    return Comparison(
        steps=len(pairing.pairs),
        taps=tally.tensors if taps else 0,
        diverging_steps=len({pair for found in findings for pair in tally.pair_of[found.rows]}),
        divergences=tuple(_divergences(tally, taps, findings)),
        only_in_a=tuple(tally.only_a),
        only_in_b=tuple(tally.only_b),
        steps_only_in_a=tuple(pairing.only_a),
        steps_only_in_b=tuple(pairing.only_b),
        frozen=tuple(dict.fromkeys(tally.changes.frozen())),
        skipped=tuple(tally.skipped),
        errors=tuple(_summarise(*each, causes[:1]) for each in zip(taps, levels, strict=True)),
        paired_by=pairing.by,
        rows=sum(len(each.rows_b) for each in pairing.pairs),
        partings=tuple(pairing.partings),
        not_compared=tuple(
            f"{key}: {reason}" for key, reason in tally.not_compared.items() if key not in compared
        ),
        dropped=_dropped(a, files_a) + _dropped(b, files_b),
        statistics_only=bool(tally.statistics),
        notes=(*pairing.notes, *(() if findings else _blind_spots(taps, conditions))),
    )


def _without_unrelated(tally: Tally) -> list[RowErrors]:
    """A tap that is far off in every layer, while the next agrees, was lined up wrongly."""
    medians = {errors: median(errors.relative) for errors in tally.taps}
    by_name: dict[str, list[RowErrors]] = defaultdict(list)
    for errors in tally.taps:
        if errors.is_guessed:
            by_name[errors.tap.name].append(errors)
    far = {
        name: same
        for name, same in by_name.items()
        if all(_UNRELATED < medians[errors] < math.inf for errors in same)
    }
    others = [e for e in tally.taps if e.tap.name not in far and e.rounding]
    order = {errors: at for at, errors in enumerate(tally.taps)}
    unrelated: set[RowErrors] = set()
    for same in far.values():
        after = next((errors for errors in others if order[errors] > order[same[0]]), None)
        if after is not None and medians[after] < _RELATED:
            unrelated.update(same)
            for errors in same:
                tally.not_compared[errors.tap.key] = "the sides hold different quantities in it"
    return [errors for errors in tally.taps if errors not in unrelated]


def _conditions(tally: Tally, a: DumpFile, b: DumpFile, known: Mapping[str, float]) -> Conditions:
    models = decode_model(a.info), decode_model(b.info)
    dtypes = {model.dtype for model in models}
    shapes = (
        {
            (file.info.padded_rows or file.layout.rows, len(side))
            for side in (p.a, p.b)
            for file in side
        }
        for p in tally.pairs
    )
    return Conditions(
        steps=tally.steps,
        rounding=max((d.rounding for d in DTYPES.values() if d.name in dtypes), default=0),
        layers=models[1].layers or models[0].layers,
        same_dtype=tally.same_dtype,
        same_shapes=all(len(sizes) == 1 for sizes in shapes)
        and not any(errors.is_guessed for errors in tally.taps),
        has_experts=any(model.experts for model in models)
        or any(re.search("expert|router|moe", errors.tap.name) for errors in tally.taps),
        known_noise=known,
    )


def _outside_tolerance(taps: list[RowErrors]) -> Iterator[Finding]:
    for at, errors in enumerate(taps):
        if errors.outside is not None and errors.outside.any():
            yield Finding(at, errors.outside, 0, "a value is outside the tolerance")


def _divergences(
    tally: Tally, taps: list[RowErrors], findings: list[Finding]
) -> Iterator[Divergence]:
    """Ranks run side by side, and a collective hands one's fault to all: the earliest tap leads."""
    found = []
    for finding in findings:
        for rank in np.unique(tally.ranks[finding.rows]):
            rows = finding.rows & (tally.ranks == rank)
            found.append((tally.steps[rows].min(), finding.tap, rank, rows, finding.evidence))
    seen = set()
    for _, at, rank, rows, evidence in sorted(found, key=lambda each: each[:3]):
        if (taps[at].tap.key, rank) not in seen:
            seen.add((taps[at].tap.key, rank))
            yield tally.describe(taps[at], rows, evidence)


def _summarise(errors: RowErrors, noise: float, causes: list[Finding]) -> TapError:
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


def _dropped(source: Dumps, files: list[DumpFile]) -> int:
    """A trace knows its own losses. A run's are in its headers, and the last ones beside them."""
    if isinstance(source, TraceDumps):
        return source.dropped
    if len(files) == 1 and files[0].location == str(source):
        return 0
    last = {file.info.run: file for file in files}
    return sum(max(file.info.dropped, dropped_steps(file.location)) for file in last.values())


def _blind_spots(taps: list[RowErrors], conditions: Conditions) -> Iterator[str]:
    noisy = [errors for errors in taps if np.nanmax(errors.distance) > 0]
    if len({errors.tap.name for errors in taps if errors.tap.layer is not None}) == 1 and noisy:
        yield "each layer has one tap: a small fault shows better with its attention and MLP tapped"
    if len(conditions.steps) < _FEW_ROWS and any(median(errors.relative) for errors in noisy):
        yield "there are few rows: a small fault shows better with a longer input"
    if conditions.has_experts and noisy:
        yield "noise can route a token to other experts, so a fault in a few rows is missed"
    if integers := next((errors for errors in noisy if not errors.rounding), None):
        yield f"the integers of {integers.tap.key} differ, in rows that already had noise"
