"""Many calls: their causes by count, and what sets the faulty ones apart from the rest."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import eq, ge, le
from typing import Any

from sgl_otel._core.names import genai
from sgl_otel.diagnose.why import Diagnosis

_CHANCE = 0.01
"""That a group is given a trait by luck, over all the traits that were tried."""
_MAX_TRAITS = 3
_LEAST_GAP = 0.3
_MAX_THRESHOLDS = 32

Facts = dict[str, Any]
"""Each is a name, a flag or a count, or None where it is not known."""


@dataclass(frozen=True)
class Trait:
    name: str
    faulty: int
    """How many of the group's calls have it."""
    others: int
    of_others: int
    chance: float


@dataclass(frozen=True)
class Group:
    stage: str
    kind: str
    members: list[Diagnosis]
    traits: list[Trait]


def by_cause(diagnoses: Sequence[Diagnosis]) -> list[Group]:
    """Largest first. A group is set against the calls in which the same stage found no fault."""
    members = defaultdict(list)
    for each in diagnoses:
        if cause := each.cause:
            members[cause[0], cause[1].kind or cause[0]].append(each)
    facts = {id(each): _facts(each) for each in diagnoses}
    groups = []
    for (stage, kind), faulty in members.items():
        passed = [
            facts[id(each)]
            for each in diagnoses
            if stage not in each.stages or each.stages[stage].verdict != "fault"
        ]
        traits = _traits([facts[id(each)] for each in faulty], passed)
        groups.append(Group(stage, kind, faulty, traits))
    return sorted(groups, key=lambda group: -len(group.members))


def _facts(diagnosis: Diagnosis) -> Facts:
    """Where several of these tell the same calls apart, the earliest is the likeliest cause."""
    record, span = diagnosis.evidence.cases[0].record, diagnosis.evidence.call.span
    server, choices = record.server, record.choices
    text = record.text if record.server else None
    return {
        "model": span.attributes.get(genai.REQUEST_MODEL),
        "config": server and server.config_digest,
        "template": record.template_digest,
        "tokenizer": server and server.tokenizer_digest,
        "engine": server and f"{server.engine} {server.version}",
        "replica": server.replica if server else span.attributes.get(genai.SERVER_ADDRESS),
        "adapter": server and (record.adapter or "none"),
        "a cache hit": None if record.cached_tokens is None else record.cached_tokens > 0,
        "a retraction": server and any(each.retractions for each in choices),
        "a stream": record.stream,
        "a grammar": record.grammar is not None,
        "media": server and record.media > 0,
        "tools": text and bool(text.tools),
        "a system message": text and any(m.get("role") == "system" for m in text.messages or ()),
        "route": record.route,
        "batch size": max((each.batch_size or 0 for each in choices), default=0) or None,
        "prompt tokens": record.prompt_tokens,
        "output tokens": max((each.output_tokens or 0 for each in choices), default=None),
    }


def _traits(faulty: list[Facts], others: list[Facts]) -> list[Trait]:
    """The best division by each fact, if luck cannot explain it."""
    best, tried = [], 0
    for fact in faulty[0]:
        ours, theirs = ([f[fact] for f in side if f[fact] is not None] for side in (faulty, others))
        if not ours or not theirs:
            continue
        traits = []
        for name, has in _divisions(fact, ours, theirs):
            tried += 1
            inside, outside = sum(map(has, ours)), sum(map(has, theirs))
            if inside / len(ours) - outside / len(theirs) >= _LEAST_GAP:
                chance = _by_luck(inside, len(ours), outside, len(theirs))
                traits.append(Trait(name, inside, outside, len(theirs), chance))
        best += sorted(traits, key=lambda trait: trait.chance)[:1]
    significant = [trait for trait in best if trait.chance * tried < _CHANCE]
    return sorted(significant, key=lambda trait: trait.chance)[:_MAX_TRAITS]


def _divisions(
    fact: str, ours: list[Any], theirs: list[Any]
) -> Iterator[tuple[str, Callable[[Any], bool]]]:
    values = set(ours)
    if len(values.union(theirs)) < 2:
        return
    if type(ours[0]) is not int:
        for value in sorted(values):
            side = "with" if value else "without"
            yield (
                f"{fact} {value}" if isinstance(value, str) else f"{side} {fact}",
                partial(eq, value),
            )
        return
    ordered = sorted(values)
    for edge in sorted({ordered[-1], *ordered[:: len(ordered) // _MAX_THRESHOLDS + 1]}):
        yield f"{fact} from {edge:,}", partial(le, edge)
        yield f"{fact} up to {edge:,}", partial(ge, edge)


def _by_luck(inside: int, faulty: int, outside: int, others: int) -> float:
    """Fisher's exact test: the chance that so many of the calls with a trait are faulty."""
    having = inside + outside
    everything = _log_ways(faulty + others, having)
    return sum(
        math.exp(_log_ways(faulty, count) + _log_ways(others, having - count) - everything)
        for count in range(inside, min(faulty, having) + 1)
    )


def _log_ways(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)
