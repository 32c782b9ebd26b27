"""A schema is compiled once: in memory, on disk, and between concurrent callers."""

import os
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

import sgl_otel
from sgl_otel.grammar import GrammarError, compile_schema
from sgl_otel.grammar.cache import memory
from sgl_otel.grammar.compiler import _Compilation
from tests.support.grammars import (
    SLOW_FOR_OUTLINES,
    accepts,
    llama_tokenizer,
    object_of,
    spans,
    walk,
)
from tests.support.recorded import written

SIMPLE = object_of(name={"type": "string"}, ok={"type": "boolean"})
BOUNDED = object_of(tags={"type": "array", "uniqueItems": True, "items": {"maximum": 5}})


@pytest.fixture
def outcome(tracing):
    """Compiles in a region, and returns what its span says of the cache."""

    def compile_(*args, **kwargs):
        with sgl_otel.region("CACHE"), suppress(GrammarError):
            compile_schema(*args, **kwargs)
        span = spans(tracing)[-1]
        return "failed " * (span.status == "error") + span.attributes["sgl.grammar.cache"]

    return compile_


@pytest.mark.parametrize("schema", [SIMPLE, BOUNDED])
def test_a_grammar_comes_from_memory_then_from_disk_unchanged(schema, by_byte, outcome, forget):
    assert [outcome(schema, by_byte), outcome(schema, by_byte)] == ["miss", "memory"]
    first = compile_schema(schema, by_byte)
    forget()
    assert outcome(schema, by_byte) == "disk"
    second = compile_schema(schema, by_byte)
    assert second is not first
    assert (second.engine, second.reason) == (first.engine, first.reason)
    assert second.unenforced == first.unenforced
    assert walk(second, by_byte, 1) == walk(first, by_byte, 1)


def test_all_that_changes_a_grammar_is_in_its_key(by_byte, outcome):
    reordered = SIMPLE | {"properties": dict(reversed(SIMPLE["properties"].items()))}
    other_end = llama_tokenizer()
    other_end.eos_token = "<s>"
    assert {
        outcome(SIMPLE, by_byte),
        outcome(reordered, by_byte),
        outcome(SIMPLE, llama_tokenizer()),
        outcome(SIMPLE, other_end),
        outcome(SIMPLE, by_byte, "llguidance"),
        outcome(SIMPLE, by_byte, compact=True),
    } == {"miss"}
    assert accepts(compile_schema(reordered, by_byte), by_byte, '{"ok":true,"name":""}')


@pytest.mark.slow
def test_a_change_to_the_compiler_outdates_the_cache(tmp_path, cache_dir):
    shutil.copytree(Path(sgl_otel.__file__).parent, tmp_path / "sgl_otel")
    program = (
        "from sgl_otel.grammar import compile_schema; from tests.support.grammars import *; "
        "print(compile_schema({'not': {'const': 1}}, plain_tokenizer()).unenforced[0].reason)"
    )
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": os.getcwd()}, "text": True}
    lowering = tmp_path / "sgl_otel/grammar/engines/lowering/contextfree.py"
    said = []
    for _ in range(2):
        said.append(subprocess.check_output([sys.executable, "-c", program], **options))
        lowering.write_text(lowering.read_text().replace("no engine supports it", "mended"))
    assert said == ["no engine supports it\n", "mended\n"]


@pytest.mark.slow
def test_a_damaged_file_is_compiled_again(by_byte, outcome, forget, cache_dir, caplog):
    outcome(SIMPLE, by_byte)
    (path,) = cache_dir.glob("*.grammar")
    whole, chance = path.read_bytes(), random.Random(0)
    damaged = [b"", whole[:7], whole[:-1], whole + b"\0"]
    for at in [*range(12), *chance.sample(range(len(whole)), 20)]:
        damaged.append(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
    for data in damaged:
        path.write_bytes(data)
        forget()
        assert outcome(SIMPLE, by_byte) == "miss"
    forget()
    assert outcome(SIMPLE, by_byte) == "disk"
    assert "is damaged" in caplog.text


def test_a_file_under_another_schemas_name_is_not_believed(by_byte, outcome, forget, cache_dir):
    outcome({"const": 1}, by_byte), outcome({"const": 2}, by_byte)
    first, second = cache_dir.glob("*.grammar")
    one, two = first.read_bytes(), second.read_bytes()
    first.write_bytes(two), second.write_bytes(one)
    forget()
    assert outcome({"const": 1}, by_byte) == "miss"


def test_both_caches_drop_the_least_recently_used(by_byte, outcome, forget, cache_dir, monkeypatch):
    a, b, c = ({"const": letter} for letter in "abc")
    monkeypatch.setenv("SGL_OTEL_CACHE_MEMORY_MB", "0.15")  # room for two
    seen = [outcome(schema, by_byte) for schema in (a, b, a, c, a, b)]
    assert seen == ["miss", "miss", "memory", "miss", "memory", "disk"]

    size = max(path.stat().st_size for path in cache_dir.glob("*.grammar"))
    monkeypatch.setenv("SGL_OTEL_CACHE_DISK_MB", str(2.5 * size / 2**20))
    (cache_dir / "notes.txt").write_text("not ours")
    outcome({"const": "d"}, by_byte)
    assert len(list(cache_dir.glob("*.grammar"))) == 2
    assert (cache_dir / "notes.txt").exists()
    forget()
    assert [outcome(b, by_byte), outcome(a, by_byte)] == ["disk", "miss"]


def test_a_cache_that_cannot_be_written_costs_only_a_warning(by_byte, outcome, cache_dir, caplog):
    cache_dir.write_text("a file in the way")
    assert [outcome(SIMPLE, by_byte), outcome(SIMPLE, by_byte)] == ["miss", "memory"]
    assert "SGL_OTEL_CACHE_DIR" in caplog.text


@pytest.mark.parametrize("schema", [SIMPLE, {"enum": []}], ids=["success", "failure"])
@pytest.mark.slow
def test_concurrent_callers_share_one_compile_and_link_to_it(
    schema, tokenizer, tracing, monkeypatch
):
    together = threading.Barrier(6, timeout=60)

    def once_all_have_arrived(method):
        return lambda *arguments: (together.wait(), method(*arguments))[1]

    for name in ("compile", "wait_for"):
        monkeypatch.setattr(_Compilation, name, once_all_have_arrived(getattr(_Compilation, name)))

    def call(_):
        with sgl_otel.region("CALLER"):
            try:
                return compile_schema(schema, tokenizer, "outlines", 60)
            except GrammarError as error:
                return str(error)

    with ThreadPoolExecutor(6) as threads:
        assert len(set(threads.map(call, range(6)))) == 1
    leader, *followers = sorted(spans(tracing), key=lambda s: s.attributes["sgl.grammar.cache"])
    assert leader.attributes["sgl.grammar.cache"] == "miss"
    for follower in followers:
        attributes = follower.attributes
        assert attributes["sgl.grammar.cache"] == "shared"
        assert (
            attributes["sgl.grammar.wait.duration_ms"]
            > leader.attributes["sgl.grammar.wait.duration_ms"]
        )
    linked = [span_id for span in written(tracing) for _, span_id, _ in span.links]
    assert linked == [leader.span_id] * 5


def test_a_waiting_caller_keeps_its_own_timeout(by_byte, monkeypatch):
    begun, may_end, compile_ = threading.Event(), threading.Event(), _Compilation.compile
    monkeypatch.setattr(
        _Compilation, "compile", lambda job: (begun.set(), may_end.wait(), compile_(job))[2]
    )
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(compile_schema, SIMPLE, by_byte, timeout=200)
        try:
            assert begun.wait(200)
            with pytest.raises(GrammarError, match="waiting for another caller"):
                compile_schema(SIMPLE, by_byte, timeout=0.01)
        finally:
            may_end.set()
        assert first.result().unenforced == []


@pytest.mark.slow
def test_a_failure_is_remembered_briefly_unless_more_is_allowed(tokenizer, outcome, monkeypatch):
    slow = (SLOW_FOR_OUTLINES, tokenizer, "outlines")
    seen = [outcome(*slow, timeout=seconds) for seconds in (0.3, 0.3, 0.2, 0.4)]
    assert seen == ["failed miss", "failed memory", "failed memory", "failed miss"]
    monkeypatch.setattr(memory, "FAILURE_SECONDS", 0)
    assert [outcome(False, tokenizer), outcome(False, tokenizer)] == ["failed miss"] * 2


@pytest.mark.parametrize(
    ("privacy", "is_kept"),
    [
        ({"capture_content": False}, False),
        ({"redact": lambda text: text.replace("quartz", "#")}, False),
        ({"redact": lambda text: text.replace("basalt", "#")}, True),
    ],
)
def test_the_disk_cache_obeys_the_privacy_settings(
    privacy, is_kept, tmp_path, by_byte, monkeypatch
):
    monkeypatch.setenv("SGL_OTEL_CACHE_DIR", str(tmp_path / "cache"))
    sgl_otel.configure(directory=tmp_path / "data", **privacy)
    compile_schema({"enum": ["quartz", tmp_path.name]}, by_byte)
    assert any(b"quartz" in path.read_bytes() for path in tmp_path.glob("cache/*")) == is_kept
