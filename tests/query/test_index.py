"""The journal's index may be stale, damaged, deleted or unwritable, and changes no result."""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import sgl_otel
from sgl_otel.journal import index
from sgl_otel.query.journal import outlines
from tests.support.conversations import call


def record(number):
    with sgl_otel.region("R", {"n": number}):
        call(f"prompt {number}")


def numbers(directory):
    found = sgl_otel.search("R", directory, None)
    assert found.complete
    assert all(each.generations[0].prompt == f"prompt {each.attributes['n']}" for each in found)
    return [each.attributes["n"] for each in found][::-1]


def test_it_holds_no_text(tracing, cli):
    @sgl_otel.traced(kind="tool")
    def lookup(word):
        raise ValueError("Qwyx3")

    with sgl_otel.region("R", {"asked": "Qwyx4 in words", "to": "Qwyx5@example.org"}) as region:
        region.add_event("note", {"said": "Qwyx6"})
        call("Qwyx0", "Qwyx1")
        with contextlib.suppress(ValueError):
            lookup("Qwyx2")
    assert "Qwyx4 in words" in cli("stats", "--by", "asked").out
    assert b"Qwyx" not in (tracing / index.FILE).read_bytes()


def test_only_the_traces_that_have_changed_are_read_again(tracing, monkeypatch):
    for number in range(3):
        record(number)
    assert numbers(tracing) == [0, 1, 2]
    refilled, refill = [], outlines.refill
    monkeypatch.setattr(outlines, "refill", lambda *each: refilled.append(refill(*each)))
    record(3)
    assert (numbers(tracing), numbers(tracing), len(refilled)) == ([0, 1, 2, 3], [0, 1, 2, 3], 1)


def test_a_deleted_file_leaves_nothing_in_it(tracing):
    with sgl_otel.region("GONE", {"user.id": "Qwyx"}) as gone:
        pass
    sgl_otel.configure(directory=tracing)
    record(0)
    assert len(sgl_otel.search()) == 2
    min(tracing.glob("journal/*.jsonl"), key=lambda path: b"GONE" not in path.read_bytes()).unlink()
    assert len(sgl_otel.search()) == 1
    stored = (tracing / index.FILE).read_bytes()
    assert not any(each.encode() in stored for each in ("GONE", "Qwyx", gone.trace_id))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[:5000],
        lambda data: data.replace(b"SQLite", b"Sqlite"),
        lambda data: data[:8192] + data[8192:].replace(b"R", b"S"),
    ],
)
def test_a_damaged_index_is_made_again(tracing, spoil):
    record(0)
    numbers(tracing)
    path = tracing / index.FILE
    path.write_bytes(spoil(path.read_bytes()))
    assert numbers(tracing) == [0]


def test_a_folder_that_cannot_be_written_is_read_with_what_it_has_gained(tracing, monkeypatch):
    def refuse(**_):
        raise PermissionError  # Permissions would not stop root.

    record(0)
    numbers(tracing)
    stored = (tracing / index.FILE).read_bytes()
    record(1)
    monkeypatch.setattr(tempfile, "mkstemp", refuse)
    assert numbers(tracing) == [0, 1]
    assert (tracing / index.FILE).read_bytes() == stored


def test_many_readers_beside_a_writer_see_every_ended_region_while_it_is_deleted(tracing):
    def read(least):
        found = numbers(tracing)
        return found == list(range(len(found))) and len(found) >= least

    with ThreadPoolExecutor(4) as readers:
        results = []
        for number in range(24):
            record(number)
            results.append(readers.submit(read, number + 1))
            if number % 3 == 0:
                index.discard(tracing)
    assert all(each.result() for each in results)
    assert not list(tracing.glob(".index-*"))


def test_it_shrinks_with_the_journal(tracing):
    def size_after_deleting(kept):
        for path in sorted(tracing.glob("journal/*.jsonl"))[:-kept]:
            path.unlink()
        sgl_otel.search("R", tracing, 1)
        return (tracing / index.FILE).stat().st_size

    for _ in range(4):
        sgl_otel.configure(directory=tracing)
        for number in range(100):
            record(number)
    assert size_after_deleting(4) > 2.5 * size_after_deleting(1)


def test_absurd_token_counts_are_unknown_and_keep_nothing_from_being_read(tracing, cli):
    with sgl_otel.region("R"):
        for _ in range(5):
            call("p", usage=(1, 2**62))
    assert '"output_tokens": null' in cli("stats", "--json").out
