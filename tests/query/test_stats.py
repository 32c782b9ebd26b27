"""`sgl-otel stats`."""

import contextlib
import json
import tracemalloc

import pytest

import sgl_otel
from sgl_otel.spans.span import start_span
from tests.support.conversations import call


def stats(cli, *flags):
    return {row["name"]: row for row in json.loads(cli("stats", "--json", *flags).out)["regions"]}


def has(row, **expected):
    assert {key: row[key] for key in expected} == expected
    return True


def test_every_source_gives_counts_and_percentiles(source, cli):
    rows = stats(cli, "--source", source, "--since", "1d")
    assert has(rows["MANY"], count=300, errors=0, duration_p50=0.149, duration_p95=0.284)
    assert has(rows["FAILS"], errors=1)
    assert has(rows["CRASH"], errors=1, duration_p50=None)
    assert rows["OUTER"]["calls"] == rows["CHAT"]["calls"] == 1


@pytest.fixture
def traffic(tracing):
    with sgl_otel.region("JOB"):
        for tier, waited in (("free", 0.1), ("free", 0.3), ("paid", 0.2)):
            with sgl_otel.region("R", {"user.tier": tier}):
                attributes = {"gen_ai.response.time_to_first_chunk": waited}
                call("p", usage=(100, 10, 50), attributes=attributes)
                call("p", usage=(100, 10), model="big", attributes={"sgl.output.valid": False})
    with sgl_otel.region("R"):
        outer = start_span("grammar.compile", start_ns=10**9)
        start_span("grammar.compile", parent=outer.context, start_ns=10**9).end(2 * 10**9)
        outer.end(3 * 10**9)
        with contextlib.suppress(ValueError), sgl_otel.generation(prompt="p"):
            raise ValueError


def test_tokens_problems_and_compile_time_by_region(traffic, cli):
    row = stats(cli)["R"]
    assert has(row, count=4, errors=1, calls=7, failed_calls=1, invalid_outputs=3)
    assert has(row, input_tokens=600, output_tokens=60, cached_tokens=150, cached_share=0.25)
    assert has(row, first_chunk_p50=0.2, first_chunk_p95=0.3, compile_time=2.0)
    heading, first, _ = cli("stats").out.splitlines()
    assert (heading.split()[:3], first.split()[:3]) == (["region", "count", "errors"], [*"R41"])
    assert has(stats(cli, "--attribute", "user.tier=paid", "--region", "R")["R"], count=1)
    assert "Only the newest 1 region" in cli("stats", "--limit", 1).err


@pytest.mark.parametrize("large", [False, True])
def test_by_an_attribute_each_call_counts_once(traffic, cli, monkeypatch, large):
    if large:
        monkeypatch.setattr("sgl_otel.query.journal.outlines._LARGE_TRACE_SPANS", 1)
    tiers, models = stats(cli, "--by", "user.tier"), stats(cli, "--by", "gen_ai.request.model")
    assert {name: (row["count"], row["calls"]) for name, row in tiers.items()} == {
        "free": (2, 4),
        "paid": (1, 2),
        None: (1, 1),
    }
    assert {name: row["count"] for name, row in models.items()} == {"m": 3, "big": 3, None: 1}
    assert "No span has 'tier'" in cli("stats", "--by", "tier").err


@pytest.mark.parametrize("is_client_traced", [False, True])
def test_a_request_that_the_server_also_recorded_counts_once(tracing, cli, is_client_traced):
    served = {"sgl.server.request.ids": ["r"], "gen_ai.usage.input_tokens": 7}
    with sgl_otel.region("R"), contextlib.ExitStack() as stack:
        if is_client_traced:
            stack.enter_context(sgl_otel.generation(prompt="p"))
        with start_span("sglang.request", served):
            call("<s>p", usage=(7, 1, 4), attributes={"sgl.server.prompt.index": 0})
    assert has(stats(cli)["R"], calls=1, input_tokens=7, cached_tokens=4)


def test_a_long_scan_shows_progress(traffic, cli, monkeypatch):
    assert "Reading" not in cli("stats").err
    monkeypatch.setattr("sgl_otel.cli.scanning._QUIET_SECONDS", 0)
    assert cli("stats").err.startswith("Reading…")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["stats", "prefix"])
def test_memory_does_not_grow_with_one_large_region(tmp_path, cli, monkeypatch, command):
    # The window and the caches are bounded. At these sizes, the smaller region fills them too.
    monkeypatch.setattr("sgl_otel.query.prefix._WINDOW_CALLS", 100)
    monkeypatch.setattr("sgl_otel.query.prefix.prompts._MOST_COUNTS", 200)
    monkeypatch.setattr("sgl_otel.journal.texts._CACHE_BYTES", 100_000)

    def peak(count):
        sgl_otel.configure(directory=tmp_path / str(count))
        with sgl_otel.region("SERVICE"):
            for number in range(count):
                call(f"{number} " * 50)
        tracemalloc.start()
        try:
            assert f'"calls": {count}' in cli(command, "--json").out
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)  # The first run's imports would hide any growth.
    assert peak(1100) * 1.25 > peak(3300)


def test_a_region_inside_one_of_the_same_name_adds_its_calls_once(tracing, cli):
    for _ in range(2):
        with sgl_otel.region("AGENT"), contextlib.suppress(ValueError), sgl_otel.region("AGENT"):
            call("p", usage=(100, 10))
            raise ValueError
    assert has(stats(cli)["AGENT"], count=4, errors=2, calls=2, input_tokens=200)
    assert has(stats(cli, "--status", "error")["AGENT"], count=2, calls=2)
    runs = json.loads(cli("diff", "--region", "AGENT", "--json").out)
    assert runs["a"]["trace_id"] != runs["b"]["trace_id"]
