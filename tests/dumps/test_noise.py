"""Telling noise from a fault, on runs whose noise and faults are drawn to order."""

import itertools
import json

import pytest
import torch

from sgl_otel.cli import main
from sgl_otel.dumps import diff
from tests.support.dumps import record_run

LAYERS, ROWS, WIDTH = 10, 4, 128


@pytest.fixture
def run(recorded, tmp_path):
    """Two taps a layer. Noise grows with depth, and what `fault` adds stays in later taps."""
    numbers = itertools.count()

    def record(fault=None, *, steps=8, noise=0.004, dtype=torch.bfloat16, **options):
        number, recorded_steps = next(numbers), []
        values, rounding = (
            torch.Generator().manual_seed(0),
            torch.Generator().manual_seed(number + 1),
        )
        for step in range(steps):
            taps, carried = {}, torch.zeros(ROWS, WIDTH)
            for layer, name in itertools.product(range(LAYERS), ("attn", "mlp")):
                x = torch.randn(ROWS, WIDTH, generator=values)
                if fault and (layer, name) == (6, "mlp"):
                    carried = fault(x, step) - x
                drift = noise * (1 + layer) ** 0.5 * torch.randn(x.shape, generator=rounding)
                taps[name, layer] = (x + carried + drift).to(dtype)
            recorded_steps.append(taps)
        return record_run(
            tmp_path / str(number), recorded_steps, request_ids=list("abcd"), **options
        )

    return record


def swap_heads(x, step):
    return torch.cat([x[:, 8:16], x[:, :8], x[:, 16:]], 1)


def test_noise_that_grows_with_depth_is_no_divergence(run):
    a, b = run(), run()
    comparison = diff(a, b)
    assert (comparison.ok, comparison.first_difference) == (True, "layers.0.attn")
    assert diff(a, b, rtol=0.016).first_divergence.layer < 3


def test_bf16_agrees_with_fp32(run):
    assert diff(run(noise=0, dtype=torch.float32), run()).ok


def test_the_tap_where_the_error_jumps_is_named(run):
    comparison = diff(run(), run(swap_heads))
    first = comparison.first_divergence
    assert (first.key, first.step, comparison.diverging_steps) == ("layers.6.mlp", 0, 8)
    assert "times the noise" in first.evidence


def test_a_fault_in_one_row_of_one_step_is_found(run):
    def one_row(x, step):
        return x.index_fill(0, torch.tensor(2), 0) if step == 5 else x

    first = diff(run(), run(one_row)).first_divergence
    assert (first.key, first.step, first.rows, first.request) == ("layers.6.mlp", 5, (2,), "c")


def test_a_fault_from_a_late_step_on_is_found(run):
    def late(x, step):
        return x + 0.1 * x.flip(1) * (step >= 34)

    first = diff(run(steps=40), run(late, steps=40)).first_divergence
    assert (first.key, first.step) == ("layers.6.mlp", 34)


def test_a_wrong_scale_is_found_below_the_jump(run):
    first = diff(run(), run(lambda x, _: x * 1.02)).first_divergence
    assert first.key == "layers.6.mlp"
    assert "B's values are 1.0" in first.evidence


def test_after_identical_layers_the_smallest_difference_counts(run):
    comparison = diff(run(noise=0), run(lambda x, _: x + 0.002 * x.flip(1), noise=0))
    assert comparison.first_divergence.key == comparison.first_difference == "layers.6.mlp"


def test_the_report_shows_the_evidence(run, capsys):
    a, b = str(run()), str(run(swap_heads))
    assert main(["dump", "diff", a, b]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "first divergence: layers.6.mlp"
    assert any("not bit-identical is layers.0.attn" in line for line in lines)
    assert [line.split()[0] for line in lines if line.endswith("◀")] == ["layers.6.mlp"]
    assert any("─ is the noise level" in line for line in lines)
    assert "▲ 6" in map(str.strip, lines)
    main(["dump", "diff", a, b, "--json"])
    errors = {each["key"]: each for each in json.loads(capsys.readouterr().out)["errors"]}
    assert errors["layers.6.mlp"]["median"] > 10 * errors["layers.6.mlp"]["noise"]


def test_statistics_are_not_passed_off_as_values(run):
    full = run(noise=0)
    assert "no values were compared" in str(diff(full, run(noise=0, mode="stats")))
    assert "only statistics" in str(diff(full, run(swap_heads, noise=0, mode="stats")))


def test_dropped_steps_are_no_all_clear(run):
    comparison = diff(run(disk_bytes="100K"), run(disk_bytes="100K"))
    assert (comparison.ok, comparison.first_divergence) == (False, None)
    assert "steps were dropped" in str(comparison)


def test_runs_with_no_tap_in_common_are_no_all_clear(recorded, tmp_path):
    a, b = (record_run(tmp_path / name, [{name: torch.ones(2, 2)}]) for name in "ab")
    assert not diff(a, b).ok
    assert str(diff(a, b)).startswith("nothing was compared")


@pytest.mark.parametrize(("size", "is_fault"), [(1, True), (2.7, False)])
def test_a_token_near_a_massive_activation_may_amplify_noise(recorded, tmp_path, size, is_fault):
    x = torch.randn(32, WIDTH, generator=torch.Generator().manual_seed(0))
    x[3] *= size
    noisy = x + 0.01 * x.flip(1)
    amplified = noisy + 0.18 * x.flip(1) * (torch.arange(32) == 3)[:, None]
    a, b = (
        record_run(tmp_path / name, [{("h", 0): first.bfloat16(), ("h", 1): last.bfloat16()}])
        for name, first, last in (("a", x, x), ("b", noisy, amplified))
    )
    assert diff(a, b).ok is not is_fault


@pytest.mark.parametrize(("name", "is_fault"), [("attention.output", False), ("mlp.output", True)])
def test_fp32_attention_may_amplify_rounding(recorded, tmp_path, name, is_fault):
    x = torch.randn(32, WIDTH, generator=torch.Generator().manual_seed(0))
    a = record_run(tmp_path / "a", [{("norm", 0): x, (name, 1): x}])
    noisy = {("norm", 0): x + 1e-6 * x.flip(1), (name, 1): x + 3e-4 * x.flip(1)}
    assert diff(a, record_run(tmp_path / "b", [noisy])).ok is not is_fault


@pytest.mark.parametrize(("rows", "is_fault"), [(4, False), (64, True)])
def test_a_few_rows_can_be_scaled_alike_by_chance(recorded, tmp_path, rows, is_fault):
    """As after a prefix-cache hit, which leaves a request with a handful of rows."""
    x = torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(0))
    noisy = x + 0.01 * x.flip(1)
    a, b = (
        record_run(tmp_path / name, [{("h", 0): first.bfloat16(), ("attn", 0): last.bfloat16()}])
        for name, first, last in (("a", x, x), ("b", noisy, noisy * 0.985))
    )
    assert diff(a, b).ok is not is_fault


@pytest.mark.parametrize(("error", "is_fault"), [(0.02, False), (0.2, True)])
def test_noise_may_have_reached_only_some_rows(recorded, tmp_path, error, is_fault):
    """A last bit that flips in one token spreads to the tokens after it, and grows there."""
    x = torch.randn(320, WIDTH, generator=torch.Generator().manual_seed(0))
    late = (torch.arange(320) >= 224)[:, None] * x.flip(1)
    a, b = (
        record_run(tmp_path / name, [{("mlp", 0): first.bfloat16(), ("attn", 1): last.bfloat16()}])
        for name, first, last in (("a", x, x), ("b", x + 0.003 * late, x + error * late))
    )
    assert diff(a, b).ok is not is_fault


@pytest.mark.parametrize(("after", "is_fault"), [(0.01, False), (0.03, True)])
def test_an_early_peak_of_noise_hides_no_late_fault(recorded, tmp_path, after, is_fault):
    """A jump that stays below the peak counts if the next tap rises with it."""
    x = torch.randn(64, WIDTH, generator=torch.Generator().manual_seed(0))
    errors = {(name, layer): 0.01 for layer in range(LAYERS) for name in ("attn", "mlp")}
    errors |= {("attn", 2): 0.03, ("attn", 9): 0.05, ("mlp", 9): after}
    a = record_run(tmp_path / "a", [dict.fromkeys(errors, x.bfloat16())])
    b = record_run(tmp_path / "b", [{k: (x + e * x.flip(1)).bfloat16() for k, e in errors.items()}])
    first = diff(a, b).first_divergence
    assert (first and first.key) == ("layers.9.attn" if is_fault else None)
