"""Any text survives being recorded, chunked and searched for."""

import itertools
import tempfile

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import sgl_otel

AWKWARD = [
    "\0",
    "\ud800",
    "\udc00",
    "\\",
    "\\ud800",
    '"',
    "\n",
    "\u2028",
    "é",
    "鳥",
    "🐤",
    "İ",
    "Σ",
]
LOOKALIKES = ['"traceId":"', '"sgl.kind","value":{"stringValue":"region"}', "[]", "null"]
pieces = st.lists(
    st.characters() | st.sampled_from(AWKWARD + LOOKALIKES) | st.text(), max_size=12
).map("".join)


@st.composite
def long_texts(draw):
    """A piece repeated across a chunk's end, or across the size at which text goes to a file."""
    piece = draw(pieces.filter(bool))
    boundary = draw(st.sampled_from([60_000, 120_000, 1 << 20]))
    return "a" * (boundary - draw(st.integers(0, 40))) + piece * draw(st.integers(1, 4))


texts = pieces | long_texts()
prompts = texts | st.lists(st.fixed_dictionaries({"role": pieces, "content": texts}), max_size=3)
counter = itertools.count()


def record(prompt, completion, note):
    name = f"any text {next(counter)}"
    with sgl_otel.region(name, {"note": note}), sgl_otel.generation(prompt=prompt) as generation:
        generation.completion(completion)
    assert sgl_otel.flush(60).dropped == 0
    return name


def read(name, source, **filters):
    (found,) = sgl_otel.search(name, source, **filters)
    (generation,) = found.generations
    return generation.prompt, generation.completion, found.attributes["note"]


@settings(max_examples=150)
@given(prompts, texts, texts, st.integers(1, 50))
@example("", "", "", 1)
@example([], "\ud83d\udc24", "\ud800" * 30_000, 1)
@example("", "ΟΔΟΣΑ", "", 3)
@pytest.mark.slow
def test_any_text_comes_back_from_the_journal_and_finds_its_region(prompt, completion, note, size):
    with tempfile.TemporaryDirectory() as directory:
        sgl_otel.configure(directory=directory)
        name = record(prompt, completion, note)
        sgl_otel.shutdown()
        filters = {"text": completion[-size:][: size // 2 + 1], "attributes": {"note": note}}
        assert read(name, directory, **filters) == (prompt, completion, note)


@pytest.fixture
def shipping(jaeger, tmp_path):
    sgl_otel.configure(directory=tmp_path, endpoint=jaeger.otlp_http)
    return jaeger.query_url


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(prompts, texts)
@example("", "")
@example("[1,2]", "\0\ud800" * 30_000)
def test_any_text_comes_back_from_jaeger(shipping, prompt, completion):
    assert read(record(prompt, completion, "-"), shipping) == (prompt, completion, "-")
