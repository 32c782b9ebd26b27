"""Was the request served with what the caller sent, and with no default that changed the output?"""

import math
import re
from difflib import get_close_matches
from typing import Any

from sgl_otel.diagnose.case import Case, scores_of
from sgl_otel.diagnose.findings import Finding, fault, ok, unknown
from sgl_otel.diagnose.record import Record
from sgl_otel.diagnose.wording import as_json, counted, listed, quote

SURPRISING_DEFAULT = "surprising default"

_BOOKKEEPING = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "stream_options"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_control", "cache_prompt", "model"),
    *("request_id", "session_id", "rid", "usage", "keep_alive", "external_trace_header"),
}
"""Fields that could not have changed the output, had the server known them."""
_PENALTIES = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0}
_SWITCHES = {"min_tokens": 0, "ignore_eos": False, "logit_bias": 0, "bad_words": 0}
_NEUTRAL: dict[str, float] = {**_PENALTIES, **_SAMPLING, **_SWITCHES}
_COUNTED = ("logit_bias", "bad_words", "allowed_token_ids")
"""The record has only their number."""
_KEEPS_TEXT = {"skip_special_tokens": False, "include_stop_str_in_output": True}
"""Engines set these values themselves for their parsers, so only to undo one is a fault."""
_USUAL = {
    "temperature": (0, 1),
    "top_p": (0.5, 1),
    "top_k": (10, math.inf),
    "min_p": (0, 0.1),
    "repetition_penalty": (1, 1.05),
}
"""Defaults that models' authors commonly ship. With no other evidence, they are no fault."""
_KNOWN = [*_NEUTRAL, "max_tokens", "stop", "seed", "response_format", "tools", "tool_choice"]
_ENGINES_OWN = ("chat_template", "add_generation_prompt", "continue_final_message", "tokenize")
"""Template arguments that the engine takes for itself."""
_THINKING = re.compile("think|reason|effort")


def check(case: Case) -> Finding:
    record = case.record
    if case.was_refused:
        if record.grammar and "grammar" in case.error_text.lower():
            return unknown("the request was refused for its grammar")
        summary = f"The server refused the request ({record.error})."
        return fault("refused", summary, case.error_text)
    if record.server is None:
        return unknown(case.missing)
    found = _ignored(record) or _changed(case) or _unread_argument(case) or _default_limit(case)
    sources = {
        name: source
        for name, source in record.sources.items()
        if name in _NEUTRAL and not _same(name, record.parameters.get(name), _NEUTRAL[name])
    }
    defaults = {name: record.parameters[name] for name in sources if sources[name] != "request"}
    for name, value in defaults.items():
        found = found or _harmful_default(case, name, value)
    if found:
        return found
    if record.template_arguments and not (case.template and case.template.variables):
        reason = case.missing if record.files is None else "it is not Jinja, or cannot be run here"
        return unknown(f"whether the template reads {listed(record.template_arguments)}: {reason}")
    notes = tuple(
        f"{name}={as_json(value)} was not the caller's choice: it is {_origin(record, name)}."
        for name, value in defaults.items()
        if name not in _SAMPLING or not _is_greedy(record) or name == "temperature"
    )
    own = [name for name in sources if sources[name] == "request" and _steers(record, name)]
    if own:
        notes += (f"The caller's own {listed(own)} can steer the answer away from the model's.",)
    return ok("no field was ignored or overridden", notes=notes)


def _steers(record: Record, name: str) -> bool:
    return name not in _SAMPLING or (name == "temperature" and record.parameters[name] > 1)


def _ignored(record: Record) -> Finding | None:
    names = [name for name in record.ignored if name.rpartition(".")[2] not in _BOOKKEEPING]
    if record.parameters.get("continue_final_message") and "add_generation_prompt" in names:
        names.remove("add_generation_prompt")  # vLLM needs it with that, and SGLang implies it.
    if not names:
        return None
    meant = {name: other for name in names if (other := _meant(name)) not in (None, name)}
    hints = [f"{name} may be meant for {other}" for name, other in meant.items()]
    what = "field" if len(names) == 1 else "fields"
    summary = f"The server does not know the {what} {listed(names)}, and went on without."
    return fault("field ignored", summary, *hints)


def _meant(name: str) -> str | None:
    name = name.rpartition(".")[2]
    by_start = (each for each in _KNOWN if name.replace("new_", "").startswith(each))
    return next(by_start, None) or next(iter(get_close_matches(name, _KNOWN, 1, 0.7)), None)


def _changed(case: Case) -> Finding | None:
    record = case.record
    if "temperature" not in record.parameters:  # It samples nothing, or failed before that.
        return None
    is_whole = record.choices and all(c.finish_reason in ("stop", "length") for c in record.choices)
    for name, asked in record.requested.items():
        used = len(record.choices) if name == "n" and is_whole else record.parameters.get(name)
        if asked is not None and (name != "n" or is_whole) and _matters(record, name, asked, used):
            sent = (
                f"{name} for {counted(asked, 'token')}"
                if name in _COUNTED
                else f"{name}={as_json(asked)}"
            )
            engine = "had none" if used is None else f"used {as_json(used)}"
            summary = f"The caller sent {sent}, and the engine {engine}."
            return fault("parameter overridden", summary)
    if lost := set(case.request.requested_stop) - {*case.request.stop, ""}:
        summary = f"The engine never got the caller's stop string {quote(min(lost))}."
        return fault("parameter overridden", summary)
    return None


def _matters(record: Record, name: str, asked: Any, used: Any) -> bool:
    """Whether the engine's value differs from the caller's in a way that can change the output."""
    if name == "max_tokens":  # A lowered one is the truncation stage's.
        allowed = max(asked, 1)  # To score a prompt, vLLM samples a token that it does not return.
        is_passed = any((each.output_tokens or 0) > allowed for each in record.choices)
        return is_passed and (used is None or used > asked)
    if name == "stop_token_ids":
        return not set(asked) <= {*(used or ()), *record.end_ids}
    if name in _KEEPS_TEXT:
        return bool(asked == _KEEPS_TEXT[name] and used not in (None, asked))
    if name in (*_SAMPLING, "seed") and _is_greedy(record):
        requested = record.requested
        asks_greedy = requested.get("temperature", 1) < 0.01 or requested.get("top_k") == 1
        if asks_greedy or not _makes_greedy(record, name):
            return False
    return name in (*_NEUTRAL, *_COUNTED, "seed", "n") and not _same(name, asked, used)


def _unread_argument(case: Case) -> Finding | None:
    record = case.record
    if not record.template_arguments or not case.template or not case.template.variables:
        return None
    read = case.template.variables
    passed = case.request.template_arguments
    dropped = read.intersection(record.template_arguments).difference(passed, _ENGINES_OWN)
    if passed and dropped:
        summary = f"The server did not pass {listed(sorted(dropped))} on to the chat template."
        return fault("template argument ignored", summary)
    given = {*record.template_arguments, *passed}
    # Clients send the switch for thinking under several names, and engines translate it.
    thinks = any(_THINKING.search(name) for name in given & read)
    unread = [
        name
        for name in record.template_arguments
        if name not in (*read, *_ENGINES_OWN) and not (thinks and _THINKING.search(name))
    ]
    reference = case.reference_template if case.named_reference else None
    if reference and reference.variables:  # If that reads it, the served template is at fault.
        unread = [name for name in unread if name not in reference.variables]
    if not unread:
        return None
    hints = [f"it reads {each}" for each in get_close_matches(unread[0], read, 1)]
    summary = f"The chat template never reads {listed(unread)}, so sending it changed nothing."
    return fault("template argument ignored", summary, *hints)


def _default_limit(case: Case) -> Finding | None:
    record, limit = case.record, case.record.parameters.get("max_tokens")
    if record.requested.get("max_tokens") is not None or not isinstance(limit, int):
        return None
    if record.sources.get("max_tokens") == "request" or case.fills_context(limit):
        return None
    if not any(c.finish_reason == "length" and c.output_tokens == limit for c in record.choices):
        return None
    summary = (
        f"The answer was cut at {counted(limit, 'token')}, a limit that the caller never set: "
        f"it is {_origin(record, 'max_tokens')}."
    )
    return fault("default limit", summary, *_in_reference(case, "max_new_tokens"))


def _harmful_default(case: Case, name: str, value: Any) -> Finding | None:
    record, reference = case.record, case.named_reference
    if name in _SAMPLING and _is_greedy(record) and not _makes_greedy(record, name):
        return None
    if reference and _same(name, value, reference.generation_config.get(name, _NEUTRAL[name])):
        return None
    low, high = _USUAL.get(name, (0, 0))
    is_foreign = reference is not None and record.sources[name] == "model"
    is_usual = not is_foreign and isinstance(value, int | float) and low <= value <= high
    steps = [step for choice in record.choices for step in scores_of(choice)]
    shown, token = _in_reference(case, name), None
    if name in _PENALTIES and steps and _is_greedy(record):
        passed_over = (
            (at, chosen, scores)
            for at, chosen, scores in steps
            if scores.rank > 0 and not (scores.masked and scores.masked[0])
        )
        if (step := next(passed_over, None)) is None:
            return None
        token, chosen, scores = step
        best = case.token(scores.top_ids[0])
        shown = (f"output token {token} is {case.token(chosen)}, not the model's {best}", *shown)
    elif name == "temperature" and value > 1 and steps and all(s.rank == 0 for *_, s in steps):
        return None
    if is_usual:
        return None
    summary = f"The caller never set {name}={as_json(value)}: it is {_origin(record, name)}."
    return fault(SURPRISING_DEFAULT, summary, *shown, token=token)


def _origin(record: Record, name: str) -> str:
    source = record.sources.get(name)
    return "from the served generation_config.json" if source == "model" else "the server's default"


def _in_reference(case: Case, key: str) -> tuple[str, ...]:
    if (reference := case.named_reference) is None:
        return ()
    value = reference.generation_config.get(key)
    has = f"no {key}" if value is None else f"{key} {as_json(value)}"
    return (f"the reference's generation_config.json has {has}",)


def _is_greedy(record: Record) -> bool:
    return record.parameters.get("temperature") == 0 or record.parameters.get("top_k") == 1


def _makes_greedy(record: Record, name: str) -> bool:
    return name == ("temperature" if record.parameters.get("temperature") == 0 else "top_k")


def _same(name: str, one: Any, other: Any) -> bool:
    one, other = (_NEUTRAL.get(name) if each is None else each for each in (one, other))
    if not isinstance(one, int | float) or not isinstance(other, int | float):
        return bool(one == other)
    if name == "top_k":  # Each engine has its own number for "all".
        one, other = (each if 0 < each < 1 << 30 else 0 for each in (one, other))
    if name == "seed":
        return bool(one in (other, -1))
    return math.isclose(one, other, abs_tol=0.01 if name == "temperature" else 1e-6)
