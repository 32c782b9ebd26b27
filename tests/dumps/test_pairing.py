"""Lining two runs up: by token, across ranks, and with a plain file."""

import itertools
from pathlib import Path

import pytest
import safetensors.torch
import torch

from sgl_otel.dumps import diff
from sgl_otel.graph import batch, gdebug
from tests.support.dumps import record_run

FIXTURES = Path(__file__).parents[1] / "fixtures/dumps"
HIDDEN = torch.randn(100, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
TEXTS = {"ours": range(10, 22), "other": range(50, 62), "edited": [*range(10, 15), *range(30, 37)]}


@pytest.fixture
def run(recorded, tmp_path):
    """Each step maps a text to the positions that it computes. Two rows of padding follow."""
    numbers = itertools.count()

    def record(*steps, wrong_at=None):
        number = next(numbers)
        gdebug.enable(directory=tmp_path / str(number), wait=True)
        for step in steps:
            positions = [at for own in step.values() for at in own]
            ids = [TEXTS[text][at] for text, own in step.items() for at in own]
            sizes = {f"{text}-{number}": len(own) for text, own in step.items()}
            with gdebug.step(request_ids=sizes, token_ids=ids, positions=positions):
                for layer in range(3):
                    rows = [0 if (layer, token) == wrong_at else token for token in ids]
                    gdebug.capture_tensor("h", HIDDEN[[*rows, number, number]], layer)
        gdebug.disable()
        return tmp_path / str(number)

    return record


COLD = ({"ours": range(10)}, {"ours": [10]}, {"ours": [11]})
WAYS = {
    "chunked": [{"ours": range(4)}, {"ours": range(4, 8)}, {"ours": [8, 9]}, *COLD[1:]],
    "cached": [{"ours": range(7, 10)}, *COLD[1:]],
    "in one pass": [{"ours": range(12)}],
    "with a neighbour": [
        {"other": range(5)},
        {"other": [5], "ours": range(10)},
        {"ours": [10], "other": [6]},
        {"other": [7], "ours": [11]},
    ],
}


@pytest.mark.parametrize("way", WAYS)
def test_rows_are_paired_by_position(run, way):
    cold = run(*COLD)
    comparison = diff(cold, run(*WAYS[way]))
    assert (comparison.ok, comparison.first_difference) == (True, None), comparison
    assert (comparison.paired_by, comparison.rows) == ("token", 5 if way == "cached" else 12)
    first = diff(cold, run(*WAYS[way], wrong_at=(1, 18))).first_divergence
    assert (first.key, first.position, first.request) == ("layers.1.h", 8, "ours-2")


def test_different_prompts_are_no_fault_and_no_all_clear(run):
    comparison = diff(run(*COLD), run({"edited": range(10)}))
    (parting,) = comparison.partings
    assert (comparison.ok, comparison.first_divergence, comparison.rows) == (False, None, 5)
    assert (parting.position, parting.token_a, parting.token_b) == (5, 15, 30)
    assert "the prompts differ at position 5" in str(comparison)


def test_unrelated_requests_compare_nothing(run):
    comparison = diff(run(*COLD), run({"other": range(10)}))
    assert not comparison.ok
    assert str(comparison).startswith("nothing was compared")


def test_a_run_that_ends_early_is_no_all_clear(run):
    assert "steps are missing" in str(diff(run(*COLD), run(COLD[0])))


@pytest.fixture
def ranks(recorded, tmp_path, monkeypatch):
    """One run of two ranks, and one of a single rank, of a tensor-parallel MLP."""
    draw = torch.Generator().manual_seed(0)
    x, up, down = (torch.randn(n, 64, generator=draw).bfloat16() for n in (12, 64, 64))

    def record(count, wrong_rank=None):
        folder = tmp_path / f"{count}-{wrong_rank}"
        for rank in range(count):
            monkeypatch.setenv("RANK", str(rank))
            own = slice(rank * 64 // count, (rank + 1) * 64 // count)
            shard = x @ up[:, own]
            partial = shard @ down[own] * (rank != wrong_rank)
            taps = {("copy", 0): x, ("shard", 0): shard, ("sum", 0): partial}
            record_run(folder, [taps | {("weight", 0): down[own]}], rows=12)
        return folder

    return record


def test_shards_and_partial_sums_are_joined_and_the_rest_is_listed(ranks):
    one, two = ranks(1), ranks(2)
    for comparison in (diff(one, two), diff(two, one)):
        assert comparison.ok, comparison
        assert [error.name for error in comparison.errors] == ["copy", "shard", "sum"]
        assert comparison.not_compared == ("layers.0.weight: it has no rows to join",)


def test_a_fault_on_one_rank_is_found(ranks):
    broken = ranks(2, wrong_rank=1)
    assert diff(ranks(1), broken).first_divergence.key == "layers.0.sum"
    first = diff(ranks(2), broken).first_divergence
    assert (first.key, first.rank) == ("layers.0.sum", 1)


def test_a_side_may_be_a_plain_safetensors_file(run, tmp_path):
    plain = tmp_path / "plain.safetensors"
    rows = HIDDEN[list(TEXTS["ours"])]
    safetensors.torch.save_file({f"model.layers.{n}.h": rows.clone() for n in range(3)}, plain)
    comparison = diff(plain, run(*COLD))
    assert (comparison.ok, comparison.rows) == (True, 12)
    assert diff(plain, run(*COLD, wrong_at=(2, 21))).first_divergence.key == "layers.2.h"


def test_a_dump_of_format_1_compares_with_one_of_format_2():
    comparison = diff(FIXTURES / "v1-full.safetensors", FIXTURES / "v2-full.safetensors")
    assert (comparison.paired_by, comparison.rows) == ("step", 3)
    assert [error.worst for error in comparison.errors[:2]] == [0, 0]


@pytest.mark.parametrize(
    ("layers", "last_width", "said"),
    [(2, 32, "B ran 2 layers, and A has 3"), (3, 24, "neither the last layer nor the logits")],
)
def test_between_engines_a_lost_or_unmatched_last_layer_is_no_all_clear(
    recorded, tmp_path, layers, last_width, said
):
    def record(engine, layers, last_width):
        batch.describe_model({"engine": engine, "layers": layers})
        widths = [*[32] * (layers - 1), last_width]
        taps = {("mlp.output", n): HIDDEN[:, :width] for n, width in enumerate(widths)}
        return record_run(tmp_path / engine, [taps], rows=100)

    comparison = diff(record("sglang", 3, 32), record("vllm", layers, last_width))
    assert (comparison.ok, said in str(comparison)) == (False, True), comparison
