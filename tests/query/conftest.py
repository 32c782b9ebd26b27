import os
import time
from dataclasses import dataclass

import pytest

import sgl_otel
from sgl_otel.cli import main
from sgl_otel.spans.regions import start_region
from sgl_otel.spans.span import start_span
from tests.support import programs, scripted
from tests.support.jaeger import running
from tests.support.tempo import Tempo

SECOND = 10**9
DIES = """
import os, sgl_otel
sgl_otel.configure()
with sgl_otel.region("CRASH"), sgl_otel.generation("last", prompt="last words"):
    os._exit(0)
"""


@dataclass(frozen=True)
class Output:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs `sgl-otel` in this process."""

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(each) for each in arguments])
        except SystemExit as stop:
            status = stop.code
        return Output(status, *capsys.readouterr())

    return run


def record_corpus(directory):
    sgl_otel.configure(directory=directory, service_name="shop")
    # One a minute, recorded out of order, each lasting `number` milliseconds.
    first = time.time_ns() - 300 * 60 * SECOND + 30 * SECOND
    for number in sorted(range(300), key=lambda number: number * 7 % 300):
        start = first + number * 60 * SECOND
        span = start_region("MANY", {"number": number, "even": number % 2 == 0}, start_ns=start)
        span.end(start + number * 10**6)
    for days in (10, 40):
        start = time.time_ns() - days * 86400 * SECOND
        start_region("OLD", {"days": days}, start_ns=start).end(start + SECOND)

    attributes = {"user.tier": "free", "ratio": 0.5, "tags": ["a b", "<c>"], "text": "[1, 2]"}
    with sgl_otel.region("TEXT_QA", attributes) as span:
        span.set_attribute("long", "é" * 70_000)
        span.add_event("retrieved", {"page": "p" * 70_000, "rank": 1})
        span.add_event("asked", {"page": "short"})
        with sgl_otel.generation("answer", prompt="Q: Capital of France?\nA:", model="m") as gen:
            start_span("graph.step", {"sgl.dump.uri": "file:///dumps/step-1.safetensors"}).end()
            gen.completion(" Paris", "stop")
    with sgl_otel.region("TEXT_LONG"):
        prompt = "x" * 59_995 + "straddling" + "鳥" * 100_000
        with sgl_otel.generation("chunked", prompt=prompt) as gen:
            gen.completion("y" * 600_000 + "buried" + "y" * 600_000)
    with pytest.raises(ValueError, match="no answer"), sgl_otel.region("FAILS"):
        raise ValueError("no answer")
    for name in ('say "hi" \\ & {x} ?#%', "batch[0]", "名前\n2"):
        with sgl_otel.region(name):
            pass

    sgl_otel.configure(directory=directory, service_name="chat")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": 'ÉTÉ "x"'}]
    with sgl_otel.region("OUTER"), sgl_otel.region("CHAT", {"user.tier": "paid"}):
        with sgl_otel.generation("reply", prompt=messages, model="big") as gen:
            gen.completion("summer")
            gen.completion("estate", index=1)
        start_span("CHAT").end()
    sgl_otel.shutdown()
    programs.script(DIES, env={"SGL_OTEL_DIR": directory})


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    record_corpus(directory)
    return directory


@pytest.fixture(scope="session")
def recent(corpus):
    """A time that leaves out all but the newest 30 of the corpus's many regions."""
    return sgl_otel.search("MANY", corpus, 30)[-1].start.isoformat()


def push(directory, endpoint):
    assert main(["push", "--source", os.fspath(directory), "--endpoint", endpoint]) == 0


@pytest.fixture(scope="session")
def corpus_in_jaeger(corpus, tmp_path_factory):
    with running(tmp_path_factory.mktemp("jaeger")) as jaeger:
        push(corpus, jaeger.otlp_http)
        yield jaeger.query_url


@pytest.fixture(scope="session")
def corpus_in_tempo(corpus):
    with Tempo() as tempo:
        push(corpus, tempo.url)
        yield tempo.url


BACKENDS = [
    pytest.param(f"corpus_in_{name}", marks=pytest.mark.slow) for name in ("jaeger", "tempo")
]


@pytest.fixture(params=["corpus", *BACKENDS])
def source(request, corpus, monkeypatch):
    """The same spans in the journal, a real Jaeger and a scripted Tempo."""
    monkeypatch.setenv("SGL_OTEL_DIR", str(corpus))
    return request.getfixturevalue(request.param)


@pytest.fixture
def model():
    """A loopback model server that replies as the test says."""
    with scripted.Server() as server:
        yield server
