"""What the running configuration has recorded, read back through the public API."""

import json

import sgl_otel
from sgl_otel.journal import segments
from sgl_otel.journal.reader import SegmentReader
from sgl_otel.spans import runtime


def regions(name=None):
    """Oldest first. A fault that the guard contained fails the test."""
    assert sgl_otel.flush().dropped == 0
    directory = runtime.current.settings.directory
    return sgl_otel.search(name, directory, limit=None)[::-1] if directory.exists() else []


def region(name="R"):
    [found] = regions(name)
    return found


def generation(name="R"):
    [found] = region(name).generations
    return found


def outputs(span):
    return json.loads(span.attributes["gen_ai.output.messages"])


def has(span, expected):
    """Whether the span has these attributes. None stands for absent."""
    assert {key: span.attributes.get(key) for key in expected} == expected
    return True


def written(directory):
    """Each ended span as often as it was written, where `search` would drop duplicates."""
    for path in segments.journal_files(directory):
        with SegmentReader.open(path) as reader:
            yield from reader.spans()


def everything_in(directory):
    files = (path.read_bytes() for path in directory.rglob("*") if path.is_file())
    return b"".join(files).decode(errors="replace")
