"""Beside the real libraries that patch what we patch, whichever starts first."""

import json
import os
import select
import socket
import subprocess
from pathlib import Path

import pytest

import sgl_otel
from tests.support.docs import ROOT
from tests.support.receiver import Receiver
from tests.support.scripted import Server

pytestmark = pytest.mark.slow

PYTHON = ROOT / ".venvs/neighbours/bin/python"
PROGRAM = Path(__file__).with_name("neighbours_program.py")
IN_REGION = {"requests", "httpx", "openai", "stream", "httpx async", "aiohttp", "to_thread"}
IN_REGION |= {"thread", "subclass", "timer", "pool"}
DATADOG_FEATURES = (
    *("INSTRUMENTATION_TELEMETRY", "REMOTE_CONFIGURATION", "CRASHTRACKING", "RUNTIME_METRICS"),
    *("CRASHTRACKING_ERRORS_INTAKE", "TRACE_STATS_COMPUTATION", "TRACE_HEALTH_METRICS", "LLMOBS"),
    *("PROFILING", "APPSEC", "APPSEC_SCA", "IAST", "AI_GUARD", "DATA_STREAMS", "AGENTLESS"),
    *("DYNAMIC_INSTRUMENTATION", "EXCEPTION_REPLAY", "LIVE_DEBUGGING", "CODE_ORIGIN_FOR_SPANS"),
    *("SYMBOL_DATABASE_UPLOAD", "FEATURE_FLAGS", "EXPERIMENTAL_FLAGGING_PROVIDER", "CIVISIBILITY"),
    *("TRACE_AWS_LAMBDA", "LLMOBS_AGENTLESS"),
)


@pytest.fixture
def silenced():
    """An environment in which no neighbour sends anything. Two sockets of ours check that."""
    theirs = ("DD_", "DATADOG", "SENTRY")
    with (
        socket.create_server(("127.0.0.1", 0)) as agent,
        socket.socket(type=socket.SOCK_DGRAM) as statsd,
    ):
        statsd.bind(("127.0.0.1", 0))
        yield {
            **{name: value for name, value in os.environ.items() if not name.startswith(theirs)},
            **{f"DD_{feature}_ENABLED": "false" for feature in DATADOG_FEATURES},
            "AWS_LAMBDA_FUNCTION_NAME": "test",  # There ddtrace has no agent, and would print.
            "DD_TRACE_AGENT_HOSTNAME": "127.0.0.1",
            "DD_TRACE_AGENT_PORT": str(agent.getsockname()[1]),
            "DD_DOGSTATSD_URL": f"udp://127.0.0.1:{statsd.getsockname()[1]}",
        }
        assert select.select([agent, statsd], [], [], 0)[0] == []


@pytest.mark.parametrize("is_first", [True, False], ids=["first", "second"])
@pytest.mark.parametrize("neighbour", ["sentry", "ddtrace", "gevent", "opentelemetry"])
def test_the_program_is_unharmed_and_both_record(neighbour, is_first, silenced, tmp_path):
    if not PYTHON.exists():
        pytest.skip("the neighbours environment is missing: run `make setup`")
    steps = [neighbour, "ours"] if is_first else ["ours", neighbour]
    with Server() as server, Receiver() as receiver:
        done = subprocess.run(
            [PYTHON, PROGRAM, server.url, *steps],
            cwd=tmp_path,
            env={**silenced, "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url},
            capture_output=True,
            text=True,
            timeout=120,
        )

    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr[-3000:]
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["answers"] == dict.fromkeys({*IN_REGION, "outside", "afterwards"}, " ok")
    [found] = sgl_otel.search("R", tmp_path / ".sgl-otel")
    recorded = sorted((call.prompt[0]["content"], call.completion) for call in found.generations)
    assert (recorded, result["dropped"]) == (sorted((name, " ok") for name in IN_REGION), 0)
    assert neighbour == "gevent" or len(result["seen"]) >= len(IN_REGION), result["seen"]
    if (neighbour, is_first) != ("opentelemetry", True):  # Its provider then delivers.
        assert sum(span.name == "chat m" for span in receiver.spans) == len(IN_REGION)
