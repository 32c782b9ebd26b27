"""Searching journals that are large, shared, damaged, moved or still being written."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
import tracemalloc

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

import sgl_otel
from sgl_otel.journal.reader import SegmentReader
from sgl_otel.spans.regions import start_region
from sgl_otel.spans.span import start_span
from tests.support.docs import ROOT

WAITS = """
import sys, sgl_otel
sgl_otel.configure(directory=sys.argv[1])
with sgl_otel.region("SLOW"), sgl_otel.generation("answer", prompt="still thinking"):
    print("started", flush=True)
    sys.stdin.read()
"""


def segments(directory):
    return sorted(directory.glob("journal/*.jsonl"))


def is_json(line):
    with contextlib.suppress(ValueError):
        return bool(json.loads(line))
    return False


def record(name, prompt="p"):
    with sgl_otel.region(name), sgl_otel.generation("g", prompt=prompt) as generation:
        generation.completion("c")


def record_history(directory, count):
    """Regions ten seconds apart in many small segments. Every tenth is open for a long time."""
    sgl_otel.configure(directory=directory)
    first = time.time_ns() - 10**15
    for number in range(count):
        if number % 100 == 0:
            sgl_otel.configure(directory=directory)
        start = first + (number - 500.5 * (number % 10 == 0)) * 10**10
        span = start_region("HISTORY", {"number": number}, start_ns=int(start))
        now = first + number * 10**10
        start_span("child", parent=span.context, start_ns=now).end(now)
        span.end(now + 1)
    sgl_otel.shutdown()
    for segment in segments(directory):
        os.utime(segment, (0, 0))  # as after a copy that loses times
    return sorted(range(count), key=lambda n: n - 500.5 * (n % 10 == 0), reverse=True)


@pytest.mark.slow
def test_pages_across_many_segments_miss_nothing_and_repeat_nothing(tmp_path):
    expected = record_history(tmp_path, 2500)
    found = sgl_otel.search("HISTORY", tmp_path, limit=None)
    assert [region.attributes["number"] for region in found] == expected
    assert all(len(region.spans) == 1 for region in found)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_journal(tmp_path):
    def peak(count):
        record_history(tmp_path / str(count), count)
        sgl_otel.search("HISTORY", tmp_path / str(count))
        tracemalloc.start()
        try:
            assert len(sgl_otel.search("HISTORY", tmp_path / str(count))) == 20
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(5000) < 1.25 * peak(500)


@pytest.mark.slow
def test_regions_within_one_huge_trace_are_read_without_the_rest_of_it(tmp_path):
    def peak(count):
        sgl_otel.configure(directory=tmp_path / str(count))
        with sgl_otel.region("EVALUATION"):
            for number in range(count):
                with sgl_otel.region("CASE"), start_span("middle"):
                    sgl_otel.generation("g", prompt=str(number)).end()
        tracemalloc.start()
        try:
            found = sgl_otel.search("CASE", limit=2)
            return found, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    (_, small), (found, large) = peak(400), peak(2000)
    assert [[span.name for span in each.spans] for each in found] == [["middle", "gen g"]] * 2
    assert [each.generations[0].prompt for each in found] == ["1999", "1998"]
    assert large < 1.25 * small
    assert len(sgl_otel.search("EVALUATION")[0].generations) == 2000


@pytest.mark.slow
def test_text_that_is_everywhere_is_found_like_text_that_is_rare(tracing):
    for number in range(5100):
        record("R", f"common {number}.")
    assert [each.generations[0].prompt for each in sgl_otel.search(text="COMMON", limit=2)] == [
        "common 5099.",
        "common 5098.",
    ]
    assert [each.generations[0].prompt for each in sgl_otel.search(text="n 7.")] == ["common 7."]


def test_a_child_that_another_process_ends_later_is_still_below_its_region(tracing):
    with sgl_otel.region("R") as region:
        pass
    sgl_otel.configure(directory=tracing)
    start_span("late", parent=region.context).end()
    assert [span.name for span in sgl_otel.search("R")[0].spans] == ["late"]


def test_a_span_whose_parent_went_elsewhere_is_still_below_its_region(tracing):
    elsewhere = TracerProvider().get_tracer("http")
    with (
        sgl_otel.region("OUTER"),
        sgl_otel.region("R"),
        trace.use_span(elsewhere.start_span("POST")),
    ):
        sgl_otel.generation("g", prompt="p").end()
    assert [each.prompt for each in sgl_otel.search("R")[0].generations] == ["p"]


def test_a_running_region_is_not_listed_until_its_process_dies(tmp_path):
    command = [sys.executable, "-c", WAITS, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"started\n"
            assert sgl_otel.search("SLOW", tmp_path) == []
        finally:
            process.kill()
    (found,) = sgl_otel.search("SLOW", tmp_path)
    assert (found.status, found.generations[0].prompt) == ("unfinished", "still thinking")


def test_duplicates_are_dropped(tracing):
    for _ in range(30):
        record("R")
    once = sgl_otel.search("R", limit=None)
    (segment,) = segments(tracing)
    segment.with_name("1-1-copy.000001.jsonl").write_bytes(segment.read_bytes() * 2)
    assert sgl_otel.search("R", limit=None) == once
    assert [len(region.spans) for region in once] == [1] * 30


@pytest.mark.slow
def test_a_journal_cut_at_any_byte_gives_every_whole_region_and_owns_up(tracing):
    for name in "AB":
        with sgl_otel.region(name):
            pass
    sgl_otel.shutdown()
    (segment,) = segments(tracing)
    data = segment.read_bytes()
    ends = [index for index, byte in enumerate(data) if byte == ord("\n")]
    for size in range(len(data), -1, -1):
        os.truncate(segment, size)
        found = sgl_otel.search(None, tracing)
        assert [each.name for each in found][::-1] == [*"AB"][: sum(e < size for e in ends[3::2])]
        assert found.complete == (size == 0 or size - 1 in ends)


def test_a_damaged_line_costs_only_its_text_and_a_warning(tracing, caplog):
    record("R", "first")
    record("R", "second")
    (segment,) = segments(tracing)
    segment.write_bytes(segment.read_bytes().replace(b'"second"', b'"second'))
    found = sgl_otel.search("R")
    assert [[each.prompt for each in region.generations] for region in found] == [
        ["[damaged in the journal]"],
        ["first"],
    ]
    assert found[0].generations[0].incomplete
    assert not found.complete
    assert "damaged lines" in caplog.text


def test_a_journal_from_a_later_release_is_refused_with_advice(tracing):
    record("R")
    (segment,) = segments(tracing)
    segment.write_bytes(segment.read_bytes().replace(b'"format":2', b'"format":99'))
    with pytest.raises(sgl_otel.Error, match="upgrade sgl-otel"):
        sgl_otel.search("R")


def test_a_content_link_is_followed_only_inside_the_data_folder(tracing, tmp_path, caplog):
    copy = tmp_path / "copy"
    shutil.unpack_archive(ROOT / "tests/fixtures/data-folder-v1.tar.gz", copy)
    assert sgl_otel.search("SAMPLE", copy)[0].generations[-1].prompt == "f" * 2_000_000

    (copy / "content").rename(tracing / "content")
    generation = sgl_otel.search("SAMPLE", copy)[0].generations[-1]
    assert "bytes left out" in generation.prompt
    assert generation.incomplete in caplog.text
    assert not sgl_otel.search("SAMPLE", copy, text="f" * 100_000).complete


def test_the_source_is_the_configured_folder_then_the_variable(tracing, tmp_path, monkeypatch):
    monkeypatch.setenv("SGL_OTEL_DIR", str(tmp_path / "other"))
    record("R")
    assert len(sgl_otel.search("R")) == 1
    sgl_otel.shutdown()
    assert sgl_otel.search("R") == []
    assert not (tmp_path / "other").exists()
    monkeypatch.setenv("SGL_OTEL_DIR", str(tracing))
    assert len(sgl_otel.search("R")) == 1


def test_the_folder_above_or_within_the_data_folder_will_do(tmp_path):
    sgl_otel.configure(directory=tmp_path / ".sgl-otel")
    record("R")
    assert len(sgl_otel.search("R", tmp_path)) == 1
    assert len(sgl_otel.search("R", tmp_path / ".sgl-otel" / "journal")) == 1


def test_a_source_that_does_not_exist_is_an_error_and_not_an_empty_list(tmp_path):
    with pytest.raises(sgl_otel.Error, match="is not a folder"):
        sgl_otel.search("R", tmp_path / "typo")


@pytest.mark.slow
@pytest.mark.parametrize("filler", [b"\0", b"\xff", b"x", b"\n", b""])
def test_damage_anywhere_in_a_segment_is_reported_when_it_hides_a_region(tracing, filler):
    for _ in range(4):
        record("R", "needle")
    sgl_otel.shutdown()
    (segment,) = segments(tracing)
    data = segment.read_bytes()
    for start in range(0, len(data) - 400, 411):
        segment.write_bytes(data[:start] + filler * 300 + data[start + 300 :])
        lines = segment.read_bytes().splitlines()
        is_noticeable = not all(map(is_json, lines))
        for filters in ({}, {"limit": None}, {"text": "needle"}, {"since": "1h"}):
            found = sgl_otel.search("R", tracing, **filters)
            assert len(found) == 4 or not (found.complete and is_noticeable)


def test_an_indexed_segment_is_parsed_again_only_when_its_bytes_change(tracing, monkeypatch):
    for _ in range(6):
        record("R")
    sgl_otel.shutdown()
    assert sgl_otel.search("RARE", tracing).complete
    with monkeypatch.context() as patch:
        patch.setattr(SegmentReader, "scan", None)
        assert sgl_otel.search("RARE", tracing).complete

    (segment,) = segments(tracing)
    status = segment.stat()
    segment.write_bytes(segment.read_bytes().replace(b'"R"', bytes(3), 1))
    os.utime(segment, ns=(status.st_atime_ns, status.st_mtime_ns))  # As a failing disk leaves it.
    assert not sgl_otel.search("R", tracing).complete
    (tracing / "index.sqlite").write_text("[torn")
    assert not sgl_otel.search("R", tracing).complete


def test_a_clock_that_was_set_back_hides_no_region_and_no_child(tmp_path):
    hour, now = 3600 * 10**9, time.time_ns()

    def at(hours, name="R", parent=None):
        start = now + int(hours * hour)
        span = start_region(name, start_ns=start, parent=parent)
        span.end(start + 1)
        return span

    sgl_otel.configure(directory=tmp_path)
    ahead = at(5)
    at(5.1, "CHILD", ahead.context)
    for _ in range(40):  # More than the tail that gives a segment its time.
        at(-3, "FILLER")
    sgl_otel.shutdown()
    os.utime(*segments(tmp_path), ns=(now - 3 * hour,) * 2)
    sgl_otel.configure(directory=tmp_path)
    for number in range(30):
        at(-2 + number / 100)

    for filters, count in [({"since": "1h"}, 1), ({"limit": None}, 31), ({"limit": 31}, 31)]:
        found = sgl_otel.search("R", tmp_path, **filters)
        assert (len(found), found.complete) == (count, True)
        assert [span.name for span in found[0].spans] == ["CHILD"]


@pytest.mark.slow
@pytest.mark.parametrize("filters", [{}, {"text": "tiny"}, {"attributes": {"n": 1}}])
def test_a_large_region_that_is_not_returned_is_not_held_in_memory(tmp_path, filters):
    def peak(count):
        sgl_otel.configure(directory=tmp_path / str(count))
        with sgl_otel.region("SERVICE", {"note": "tiny", "n": 2}):
            for _ in range(count):
                sgl_otel.generation(prompt="p" * 300).end()
        with sgl_otel.region("TINY", {"n": 1}):
            sgl_otel.generation(prompt="tiny").end()
        tracemalloc.start()
        try:
            assert [each.name for each in sgl_otel.search(limit=1, **filters)] == ["TINY"]
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(3600) < 1.25 * peak(1200)


def test_a_large_trace_gives_the_records_that_a_small_one_does(tracing, monkeypatch):
    elsewhere = TracerProvider().get_tracer("http")
    with sgl_otel.region("OUTER"):
        record("INNER")
        with trace.use_span(elsewhere.start_span("POST")):
            sgl_otel.generation("orphan", prompt="p").end()
    (segment,) = segments(tracing)
    segment.with_name("1-1-copy.000001.jsonl").write_bytes(segment.read_bytes())
    small = sgl_otel.search()
    (tracing / "index.sqlite").unlink()
    monkeypatch.setattr("sgl_otel.query.journal.outlines._LARGE_TRACE_SPANS", 1)
    assert sgl_otel.search() == small
    assert [len(region.spans) for region in small] == [1, 3]
