"""An export may come from anyone: it is read or refused in a line, whatever it holds."""

import io
import json
import random
import zipfile
from pathlib import Path
from zlib import crc32

import pytest
import requests
from msgspec.structs import replace

import sgl_otel
from sgl_otel.journal.codec import Encoder
from sgl_otel.journal.reader import SegmentReader
from sgl_otel.journal.records import Json
from tests.support import scripted

FIXTURES = Path(__file__).parents[1] / "fixtures"
COMMANDS = ["show last --full", "show last --json", "search --text a", "stats", "calls", "prefix"]
COMMANDS += ["diff last last", "why last", "why last --quote ok", "dump show last"]
COMMANDS += ["replay last --call 1 --dry-run --url 127.0.0.1:1"]
SCALARS = [True, -1, 0, 2**63, 1e308, "", "x", "[]", '{"a":', "null", '[{"parts":3}]', "\x1b[2J"]
VALUES = [*SCALARS, None, [], {}, [[]], [None], [1, "a"], {"role": 1, "content": [2]}]
TOOL_CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def members(file):
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def pack(file, found):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in found.items():
            archive.writestr(name, data)


@pytest.fixture
def export(tracing, cli, tmp_path):
    @sgl_otel.traced(kind="tool")
    def lookup(city):
        return {"rain": True}

    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "string"}}}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}]
    body = {"model": "m", "tools": [{"type": "function", "function": {"name": "f"}}]}
    with scripted.Server() as server, sgl_otel.region("R", {"user": "a"}) as span:
        span.add_event("seen", {"rank": 1})
        server.reply(scripted.chat({"tool_calls": [TOOL_CALL]}))
        for more in ({}, {"response_format": schema}):
            url = server.url + "/v1/chat/completions"
            requests.post(url, json=body | more | {"messages": messages})
            messages = [*messages, {"role": "tool", "tool_call_id": "c", "content": "[1]"}]
        lookup("Oslo")
        with sgl_otel.generation(prompt="plain") as call:
            call.completion("ok", "length")
    cli("export", "last", "-o", file := tmp_path / "theirs.zip")
    return file


def mutated(value, chance, choices):
    """A copy in which one value, at any depth, is another. JSON within text counts too."""
    if isinstance(value, str) and value[:1] in ("{", "[") and chance.random() < 0.9:
        return json.dumps(mutated(json.loads(value), chance, VALUES))
    if not isinstance(value, dict | list) or not value or chance.random() < 0.1:
        return chance.choice(choices)
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value = value.copy()
    value[key] = mutated(value[key], chance, choices)
    return value


def with_a_wrong_value(data, chance):
    """With right checksums, as a newer or a faulty writer would leave it."""
    spans = list(SegmentReader(io.BytesIO(data)).spans())
    at = chance.randrange(len(spans))
    span = spans[at]
    if span.prompt and chance.random() < 0.25:
        spans[at] = replace(span, prompt=mutated(span.prompt, chance, VALUES))
    else:
        key = chance.choice(list(span.attributes))
        value = mutated(span.attributes[key], chance, [*SCALARS, [], [1, "a"]])
        spans[at] = replace(span, attributes=span.attributes | {key: value})
    return b"".join(map(Encoder().encode, spans))


def with_a_wrong_line(data, chance):
    lines = data.splitlines()
    at = chance.randrange(len(lines))
    lines[at] = json.dumps(mutated(json.loads(lines[at]), chance, VALUES)).encode()
    return b"\n".join([*lines, b""])


def assert_no_traceback(cli, file, seed):
    for command in COMMANDS:
        done = cli(*command.split(), "--source", file)
        assert done.status in (0, 1) or len(done.err.splitlines()) == 1, (seed, command, done.err)
        assert "\x1b" not in done.out + done.err, (seed, command)


@pytest.mark.slow
def test_no_mutation_gives_a_traceback(export, cli, tmp_path):
    file, old, new = tmp_path / "mutated.zip", members(FIXTURES / "export-v1.zip"), members(export)
    opened = 0
    for seed in range(80):
        chance = random.Random(seed)
        found, spoil = chance.choice([(new, with_a_wrong_value)] * 3 + [(old, with_a_wrong_line)])
        pack(file, found | {"spans.jsonl": spoil(found["spans.jsonl"], chance)})
        if seed % 10 == 0:
            data = bytearray(file.read_bytes())
            data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
            file.write_bytes(data)
        assert_no_traceback(cli, file, seed)
        opened += cli("show", "last", "--source", file).status == 0
    assert opened > 40


def line(kind, payload):
    return b'["%b","%08x",%b]\n' % (kind, crc32(payload, kind[0]), payload)


def doubling_texts(span):
    texts = [line(b"T", b"%d,[\t%d\t,\t%d\t]" % (n + 1, n, n)) for n in range(1, 60)]
    return b"".join([line(b"T", b'1,"ha"'), *texts])


def nested_spans(span):
    ids = [f"{number:016x}" for number in range(1, 2_003)]
    spans = (replace(span, span_id=a, parent_id=b) for a, b in zip(ids[1:], ids, strict=False))
    return b"".join(map(Encoder().encode, spans))


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (doubling_texts, "JSON values"),
        (nested_spans, "2,000 levels of spans"),
        (lambda span: b'{"events":[' + b"{}," * 3_000_000 + b"{}]}\n", "values in one line"),
        (lambda span: b"\n" * 300_000, "200,000 spans"),
        (
            lambda span: Encoder().encode(replace(span, prompt=Json([b"[" * 300 + b"]" * 300]))),
            "200 levels of JSON",
        ),
        (
            lambda span: Encoder().encode(replace(span, prompt=["x" * 2**20] * 100)),
            "bytes of text",
        ),
    ],
)
def test_an_export_past_a_limit_is_refused_by_name(make, limit, export, cli):
    found = members(export)
    span = next(SegmentReader(io.BytesIO(found["spans.jsonl"])).spans())
    pack(export, found | {"spans.jsonl": make(span)})
    done = cli("show", "last", "--source", export)
    assert (done.status, limit in done.err) == (2, True), done.err


def test_an_id_that_is_not_hex_never_reaches_the_terminal(export, cli):
    found = members(export)
    span = next(SegmentReader(io.BytesIO(found["spans.jsonl"])).spans())
    pack(export, found | {"spans.jsonl": Encoder().encode(replace(span, span_id="\x1b[2J"))})
    done = cli("show", "last", "--text", "rain", "--source", export)
    assert (done.status, done.out, "malformed" in done.err) == (2, "", True)


def test_a_trace_that_compresses_well_still_opens(tracing, cli, tmp_path):
    with sgl_otel.region("R"):
        for _ in range(60):
            with sgl_otel.generation(prompt="x" * 1_000_000):
                pass
    cli("export", "last", "-o", tmp_path / "long.zip")
    assert len(sgl_otel.search("R", tmp_path / "long.zip")[0].generations) == 60
