"""A damaged dump is read, or refused in one line with exit status 2."""

import base64
import json
import random
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sgl_otel.cli import main
from sgl_otel.dumps import DumpError, diff, load_dump
from sgl_otel.dumps.fingerprint import read_fingerprints
from sgl_otel.dumps.subset import subset

FIXTURES = Path(__file__).parents[1] / "fixtures/dumps"
SAMPLES = sorted(FIXTURES.glob("*.safetensors"))
ODD_VALUES = [
    *(None, True, "", "4", "F4", "\ud800", [], {}, [None], [[]], [0], [0, 2**40], [2**40, 0]),
    *(-1, 0, 1, 2, 5, 2**31 - 1, 2**62, 10**30, 0.5, -1e308, float("nan"), float("inf")),
]
ABSENT = object()
mutating = settings(max_examples=100, suppress_health_check=list(HealthCheck))


def opened(path):
    """The header, with the JSON in its metadata parsed too, and the tensors' bytes."""
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header["__metadata__"] = {k: json.loads(v) for k, v in header["__metadata__"].items()}
    return header, data[end:]


def save(path, header, tensors):
    if isinstance(metadata := header.get("__metadata__"), dict):
        header = header | {"__metadata__": {k: json.dumps(v) for k, v in metadata.items()}}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + tensors)
    return path


def places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from places(node[key])


def read_in_every_way(path, good, capsys):
    for words in (["show"], ["show", "--json", "--token", "0"], ["diff", good], ["diff", path]):
        status = main(["dump", *map(str, words), str(path)])
        assert capsys.readouterr().err.count("\n") == (status == 2)
    for read in (
        lambda: load_dump(path, "np", padding=True),
        lambda: load_dump(path, "np", request="a"),
        lambda: subset(str(path), lambda _: True),
        lambda: diff(path, good),
    ):
        try:
            read()
        except DumpError as error:
            assert "\n" not in str(error)  # noqa: PT017


@mutating
@given(st.integers(0, 2**32))
def test_a_wrong_value_anywhere_in_a_header(tmp_path, capsys, seed):
    draw = random.Random(seed)
    header, tensors = opened(good := draw.choice(SAMPLES))
    node, key = draw.choice(list(places(header)))
    if (value := draw.choice([*ODD_VALUES, ABSENT])) is ABSENT:
        del node[key]
    else:
        node[key] = value
    read_in_every_way(save(tmp_path / "damaged.safetensors", header, tensors), good, capsys)


@settings(mutating, max_examples=40)
@given(st.data())
def test_a_wrong_byte_anywhere_in_a_file(tmp_path, capsys, data):
    damaged = bytearray((good := data.draw(st.sampled_from(SAMPLES))).read_bytes())
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.sampled_from(b'-09"x[.\0'))
    (path := tmp_path / "damaged.safetensors").write_bytes(damaged)
    read_in_every_way(path, good, capsys)


@mutating
@given(st.data())
def test_a_wrong_byte_anywhere_in_a_fingerprint(data):
    damaged = bytearray(base64.b64decode((FIXTURES / "fingerprint-v1.base64").read_text()))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.sampled_from(b'-09"[\xff'))
    try:
        (found,) = read_fingerprints([base64.b64encode(damaged).decode()]).values()
    except DumpError:
        return
    assert found.values.shape[:2] == found.present.shape == (len(found.positions), len(found.taps))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"rows": 2**30}, "the most is 4,194,304"),
        ({"requests": [{}] * 600_000}, "more than 500,000 lists and objects"),
        ({"run": "x" * (33 << 20)}, "the most is 33,554,432"),
    ],
    ids=["rows", "containers", "bytes"],
)
def test_a_header_past_a_limit_is_refused(tmp_path, fields, cause):
    header, tensors = opened(SAMPLES[0])
    header["__metadata__"]["sgl_otel.step"] |= fields
    with pytest.raises(DumpError, match=cause):
        load_dump(save(tmp_path / "large", header, tensors))
