"""The fingerprint's format, and how its ranks join."""

import base64
import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors

from sgl_otel.dumps import DumpError
from sgl_otel.dumps.fingerprint import (
    MLP,
    Fingerprint,
    ProjectedTap,
    encode,
    project,
    read_fingerprints,
)
from sgl_otel.dumps.fingerprint.projection import matrix
from sgl_otel.dumps.records import ModelInfo

ROWS = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)


def part(rows, rank=0, ranks=2, layer=0):
    tap = ProjectedTap("mlp.output", layer, rows.shape[1], MLP)
    positions = np.array([4, 5, 9])
    shares = np.ones((3, 1), np.uint8)
    model, values = ModelInfo(ranks=ranks), project(rows)[:, None]
    return Fingerprint(
        "a", model, (rank,), (tap,), positions, positions + 100, positions > 4, values, shares
    )


def joined(*parts):
    return read_fingerprints(map(encode, parts))["a"]


def test_the_projection_never_changes():
    assert hashlib.sha256(matrix().tobytes()).hexdigest()[:16] == "5f79fa599d2a782d"


def test_stock_safetensors_opens_a_fingerprint():
    stored = dict(safetensors.deserialize(base64.b64decode(encode(part(ROWS)))))
    assert (stored["values"]["dtype"], stored["values"]["shape"]) == ("BF16", [3, 1, 8])


@pytest.mark.parametrize(
    "ranks",
    [
        (ROWS, ROWS),
        (ROWS - ROWS[::-1] / 3, ROWS[::-1] / 3),
        (ROWS[:, :32], ROWS[:, 32:]),
        (np.vstack([ROWS[:1], ROWS[1:] / 4]), np.vstack([ROWS[:1], 3 * ROWS[1:] / 4])),
    ],
    ids=["copies", "partial sums", "shards", "reduced in one step only"],
)
def test_ranks_join_into_the_projection_of_the_whole(ranks):
    whole = joined(*(part(rows, rank) for rank, rows in enumerate(ranks)))
    assert whole.present.all()
    assert whole.token_ids.tolist() == [104, 105, 109]
    np.testing.assert_allclose(whole.values[:, 0], project(ROWS, whole.taps[0].width), atol=3e-3)


def test_a_value_is_absent_until_every_rank_has_given_its_part():
    assert not joined(part(ROWS), part(ROWS)).present.any()
    late = replace(part(ROWS, 1), positions=np.array([4, 5, 8]))
    assert joined(part(ROWS), late).present[:, 0].tolist() == [True, True, False, False]


def test_pipeline_stages_add_their_layers():
    whole = joined(part(2 * ROWS, 1, ranks=1, layer=1), part(ROWS, 0, ranks=1))
    assert [tap.key for tap in whole.taps] == ["layers.0.mlp.output", "layers.1.mlp.output"]
    np.testing.assert_allclose(whole.values[:, 1], 2 * whole.values[:, 0])


def test_a_fingerprint_that_a_backend_cut_is_refused():
    with pytest.raises(DumpError, match="damaged"):
        read_fingerprints([encode(part(ROWS))[:400]])


def test_format_1_stays_readable():
    sample = Path(__file__).parents[1] / "fixtures/dumps/fingerprint-v1.base64"
    fingerprint = read_fingerprints([sample.read_text()])["a"]
    assert [(tap.key, tap.role) for tap in fingerprint.taps] == [("layers.0.mlp.output", MLP)]
    np.testing.assert_allclose(fingerprint.values[:, 0], project(np.eye(3, 64)))
