"""Each way in which the stock pipeline loses spans, in a real subprocess, with none lost."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import sgl_otel
from tests.support.loss_program import NAME, SPANS, prompt_for
from tests.support.losses import run_case
from tests.support.programs import cli
from tests.support.receiver import Receiver

pytestmark = pytest.mark.slow

PROTOCOLS = ["http", "grpc"]
DEATHS = {"SIGTERM": -signal.SIGTERM, "SIGKILL": -signal.SIGKILL}
NEED_PUSH = {"burst", "down at exit", "os._exit", *DEATHS}


def prompts_in(source, **options):
    found = sgl_otel.search(NAME, source=source, **options)
    return sorted(generation.prompt for region in found for generation in region.generations)


def prompts_of(case):
    return sorted(prompt_for(case, number) for number in range(SPANS[case]))


def jaeger_environment(jaeger, protocol, directory):
    return {
        "OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.otlp_grpc if protocol == "grpc" else jaeger.otlp_http,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc" if protocol == "grpc" else "http/protobuf",
        "SGL_OTEL_DIR": str(directory),
    }


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("case", [case for case in SPANS if case != "outage"])
def test_no_span_is_lost(case, protocol, tmp_path):
    with Receiver(protocol) as receiver:
        environment = {**receiver.environment, "SGL_OTEL_DIR": str(tmp_path)}
        run = run_case(case, "ours", receiver, environment)
        assert run.status == DEATHS.get(case, 0), run.stderr
        if case in NEED_PUSH:
            cli("push", env=environment)
    # Each generation is in a region of its own, of the same name.
    assert receiver.names() == [NAME] * 2 * SPANS[case]
    assert max(receiver.sizes) < 4 << 20
    if case == "down at exit":
        assert f"{2 * SPANS[case]} spans are pending" in run.stderr
        assert "sgl-otel push" in run.stderr
    if case != "burst":
        assert prompts_in(tmp_path, limit=SPANS[case]) == prompts_of(case)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    "case", ["32 KB prompts", "6 MB prompt", "lone surrogate", "down at exit", "SIGKILL"]
)
def test_jaeger_has_every_prompt_whole_after_a_restart(
    case, protocol, own_jaeger, tmp_path, monkeypatch
):
    environment = jaeger_environment(own_jaeger, protocol, tmp_path)
    run_case(case, "ours", own_jaeger, environment)
    cli("push", env=environment)
    own_jaeger.stop()
    own_jaeger.start()
    monkeypatch.setenv("SGL_OTEL_DIR", str(tmp_path))
    assert prompts_in(own_jaeger.query_url, limit=SPANS[case]) == prompts_of(case)


def test_an_outage_of_twenty_seconds_is_made_good_with_no_push(own_jaeger, tmp_path):
    def outage(receiver, environment):
        return run_case("outage", "ours", receiver, environment)

    with Receiver("http") as http, Receiver("grpc") as grpc, ThreadPoolExecutor(3) as pool:
        runs = [
            pool.submit(outage, each, {**each.environment, "SGL_OTEL_DIR": str(tmp_path / name)})
            for name, each in (("http", http), ("grpc", grpc))
        ]
        runs.append(
            pool.submit(outage, own_jaeger, jaeger_environment(own_jaeger, "grpc", tmp_path / "j"))
        )
        warnings = [run.result().stderr.count("cannot send spans") for run in runs]
    assert warnings == [1, 1, 1]
    assert http.names() == grpc.names() == [NAME] * 2 * SPANS["outage"]
    assert prompts_in(own_jaeger.query_url, limit=SPANS["outage"]) == prompts_of("outage")
