"""Say why prompts miss the prefix cache, the most costly cause first."""

import re
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from sgl_otel.cli.arguments import add_filter_arguments
from sgl_otel.cli.render.terminal import counted, one_line, print_report
from sgl_otel.cli.scanning import Scan
from sgl_otel.query.prefix import MissPlace, PrefixAnalysis
from sgl_otel.query.prefix.causes import MISSED

_MOST_SHOWN = 5
_NO_COUNTS = (
    "No call reports cached tokens, so a prefix that was the same and still missed cannot be seen. "
    "Start SGLang with --enable-cache-report, or vLLM with --enable-prompt-tokens-details."
)


def add_arguments(parser: ArgumentParser) -> None:
    add_filter_arguments(parser, limit=None)


def run(args: Namespace) -> int:
    scan, analysis = Scan(args), PrefixAnalysis()
    for region in scan.regions(nested=False):
        for call in region.calls():
            analysis.add(call)
    places = analysis.places()
    notes = [*filter(None, [scan.miss]), *scan.notes]
    if analysis.skipped:
        left_out = counted(analysis.skipped, "call")
        notes.append(f"Left out {left_out}: failed, an embedding, or with no whole prompt.")
    if analysis.calls and analysis.cached_tokens is None:
        notes.append(_NO_COUNTS)
    report = {
        "calls": analysis.calls,
        "input_tokens": analysis.input_tokens,
        "input_tokens_estimated": analysis.has_estimated_totals,
        "cached_tokens": analysis.cached_tokens,
        "places": [_json(place, analysis.calls) for place in places],
        "complete": not scan.notes,
    }
    source = re.sub("(?<=://)[^/]*@", "", args.source or "")  # No password.
    lines = _lines(analysis, places, source and f" --source {shlex.quote(source)}")
    print_report(args.json, report, () if scan.miss else lines, notes)
    return 1 if places else 0


def _sentence(place: MissPlace, calls: int) -> str:
    lost = f"about {place.tokens / place.calls:,.0f} tokens"
    lost += " behind it" * (place.cause.kind != MISSED)
    share = f"{place.calls / calls:.0%}" if place.calls * 100 >= calls else "under 1%"
    return f"{place.cause}, and {lost} are computed again in {share} of calls"


def _json(place: MissPlace, calls: int) -> dict[str, Any]:
    cause = place.cause
    return {
        "kind": cause.kind,
        "summary": _sentence(place, calls),
        "after": cause.after,
        "was": cause.was,
        "now": cause.now,
        "calls": place.calls,
        "share": place.calls / calls,
        "tokens": round(place.tokens),
        "tokens_per_call": round(place.tokens / place.calls),
        "estimated": True,
        "model": place.model,
        "region": place.region,
        "example": place.example,
        "advice": cause.advice,
    }


def _lines(analysis: PrefixAnalysis, places: list[MissPlace], source: str) -> Iterator[Text]:
    sent, cached = analysis.input_tokens, analysis.cached_tokens
    totals = f"{counted(analysis.calls, 'call')}, {'about ' * analysis.has_estimated_totals}"
    totals += counted(sent, "input token")
    yield Text(totals if cached is None else f"{totals}, {cached / sent:.0%} of them cached", "dim")
    if analysis.calls < 2:
        yield Text("It takes two calls or more to compare prompts.")
    elif not places:
        yield Text("No cause of misses found: prompts part only where their text is new.", "green")
    for number, place in enumerate(places[:_MOST_SHOWN], 1):
        cause, sentence = place.cause, one_line(_sentence(place, analysis.calls))
        yield Text(f"\n{number}. {sentence[0].upper()}{sentence[1:]}.", "bold")
        cost = f"an estimated {place.tokens:,.0f} tokens ({place.tokens / sent:.0%} of all input)"
        rows = {
            "cost": f"{cost} over {counted(place.calls, 'call')}",
            "first in": ", ".join(str(each) for each in (place.region, place.model) if each),
            "was": cause.was,
            "now": cause.now,
            "to do": cause.advice,
            "next": f"sgl-otel diff {' '.join(place.example)}{source}",
        }
        for label, value in rows.items():
            if value:
                yield Text.assemble((f"   {label:9}", "dim"), one_line(value))
    if (hidden := len(places) - _MOST_SHOWN) > 0:
        yield Text(f"\n… and {counted(hidden, 'cheaper place')}: --json lists them", "dim")
