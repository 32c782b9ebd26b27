"""What `dump diff` and `dump verify` must not pass, and what they must not blame."""

import itertools

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from sgl_otel.cli import main
from sgl_otel.dumps import diff
from sgl_otel.dumps.compare.judge.noise import RunConditions
from sgl_otel.dumps.compare.judge.taps import find_faults
from sgl_otel.dumps.compare.measure import RowErrors
from sgl_otel.dumps.records import Tap
from sgl_otel.graph import gdebug
from tests.support.dumps import record_run


@pytest.fixture
def run(recorded, tmp_path):
    """Six noisy layers, and then the given taps."""
    numbers, draw = itertools.count(), torch.Generator().manual_seed(0)
    hidden = torch.randn(32, 64, generator=draw)

    def record(taps, name="hidden"):
        noise = 1 + 0.005 * torch.randn(6, *hidden.shape, generator=draw)
        taps = {(name, n): hidden * noise[n] for n in range(6)} | taps
        taps = {key: x.bfloat16() if x.is_floating_point() else x for key, x in taps.items()}
        return record_run(tmp_path / f"run{next(numbers)}", [taps], rows=32)

    return record


def drawn(*shape, seed=1):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("mask", [-torch.inf, -1e9, -1e4, -100, 5e4])
def test_a_mask_of_any_value_hides_no_fault(run, mask):
    def scores(seed):
        return {
            ("scores", 6): drawn(32, 32, seed=seed)
            + (torch.arange(32) > 23) * torch.tensor(mask).nan_to_num()
        }

    assert diff(run(scores(1)), run(scores(1))).ok
    assert diff(run(scores(1)), run(scores(2))).first_divergence.layer == 6


@pytest.mark.parametrize(
    ("value", "is_ok"), [(torch.nan, False), (torch.inf, False), (-torch.inf, True)]
)
def test_nan_on_both_sides_is_no_all_clear(run, value, is_ok):
    taps = {("out", 6): drawn(32, 8).index_fill(1, torch.tensor(3), value)}
    comparison = diff(run(taps), run(taps))
    assert (comparison.ok, str(comparison).startswith("both sides hold NaN")) == (is_ok, not is_ok)


@pytest.mark.parametrize(
    ("change", "is_ok"),
    [
        (lambda x: x + 3, True),
        (lambda x: x.scatter(1, x.argmax(1, keepdim=True), 0), False),
        (lambda x: x.index_fill(1, x[0].argmin(), 0), False),
    ],
    ids=["all shifted", "the best lost", "an unlikely one zeroed"],
)
def test_logits_are_judged_as_distributions(run, change, is_ok):
    logits = drawn(32, 30_000)
    other = change(logits + 0.01 * drawn(32, 30_000, seed=2))
    assert diff(run({"logits": logits}), run({"logits": other})).ok is is_ok


def test_one_row_of_the_experts_counts_only_if_it_was_routed_alike(run):
    output, experts = drawn(32, 64), torch.zeros(32, 2, dtype=torch.long)
    wrong = output.index_fill(0, torch.tensor(5), 0)

    def layer(experts, output):
        return run({("mlp.router", 6): experts, ("mlp.output", 6): output}, "mlp.output")

    reference = layer(experts, output)
    assert diff(reference, layer(experts.index_fill(0, torch.tensor(5), 1), wrong)).ok
    assert diff(reference, layer(experts, wrong)).first_divergence.rows == (5,)


def test_an_expert_that_is_a_little_wrong_shows_in_the_rows_that_chose_it(run):
    output, experts = drawn(32, 64), torch.zeros(32, 2, dtype=torch.long)
    wrong = output + 0.15 * drawn(32, 64, seed=2) * (torch.arange(32) % 8 == 1)[:, None]
    a, b = (
        run({("mlp.router", 6): experts, ("mlp.output", 6): each}, "mlp.output")
        for each in (output, wrong)
    )
    assert diff(a, b).first_divergence.rows == (1, 9, 17, 25)


def test_a_rerouted_row_is_not_held_to_the_noise_of_its_neighbours():
    """Row 5 is rerouted in layer 0. In layer 1, it alone of its window has a clear choice."""
    is_row, ones, taps = np.arange(32) == 5, np.ones(32), []
    for layer, name, error in ((0, "attn", 0), (0, "mlp", 0.5), (1, "attn", 0.03), (1, "mlp", 0.5)):
        tap = Tap(f"layers.{layer}.{name}.output", f"{name}.output", layer, "BF16", (32, 8))
        errors = RowErrors(tap, None, 2**-8, (), False, 0.01 + error * is_row, ones, 0 * ones)
        errors.noise, errors.margin = 0.01 * ones, 100.0 * layer * is_row
        taps.append(errors)
    assert find_faults(taps, RunConditions(np.arange(32), has_experts=True)) == []


@pytest.fixture
def served(recorded, tmp_path):
    numbers = itertools.count()

    def record(model, length=20, taps=("model.layers.*", "**.o_proj", "**.mlp", "lm_head"), **how):
        folder = tmp_path / f"served{next(numbers)}"
        gdebug.enable(directory=folder, wait=True)
        with gdebug.watch(model, *taps, inputs=False):
            model.generate(torch.arange(1, length + 1)[None], **{"max_new_tokens": 4} | how)
        gdebug.disable()
        return folder

    return record


@pytest.fixture
def dump(capsys):
    def command(*words):
        """The exit status and the first line."""
        capsys.readouterr()
        return main(["dump", *map(str, words)]), capsys.readouterr().out.partition("\n")[0]

    return command


@pytest.mark.slow
def test_the_first_line_says_how_much_was_compared(checkpoint, served, dump, tmp_path):
    status, line = dump("verify", served(checkpoint()))
    assert status == 0
    assert line.endswith(
        f"(23 of 23 tokens, 4 of 4 layers, the logits) against {tmp_path}/llama in transformers"
    )
    status, line = dump("verify", served(checkpoint(), taps=["model.layers.0"]))
    assert (status, "neither the last layer nor the logits" in line) == (1, True)


def test_one_row_of_a_long_cached_prompt_is_no_all_clear(recorded, tmp_path):
    for name, start in (("cold", 0), ("cached", 99)):
        gdebug.enable(directory=tmp_path / name, wait=True)
        with gdebug.step(token_ids=range(start, 100), positions=range(start, 100)):
            gdebug.capture_tensor("h", drawn(100, 8)[start:], 0)
        gdebug.disable()
    comparison = diff(tmp_path / "cold", tmp_path / "cached")
    assert (comparison.ok, "1 of 100 tokens" in str(comparison)) == (False, True)


@pytest.mark.slow
def test_verify_fails_a_server_that_has_lost_a_layer(checkpoint, served, dump):
    folder = served(checkpoint(num_hidden_layers=3), taps=["model.layers.*"])
    status, line = dump("verify", folder)
    assert (status, line.startswith("the server ran 3 layers")) == (1, True)


@pytest.mark.slow
def test_a_sampler_that_takes_the_worst_token_fails_and_another_seed_does_not(
    checkpoint, served, dump
):
    model = checkpoint()
    model.lm_head.weight *= 5
    greedy, worst = served(model), served(model, logits_processor=[lambda _, scores: -scores])
    for words in (("diff", greedy, worst), ("diff", worst, greedy)):
        status, line = dump(*words)
        assert (status, "took a token that its own logits hardly allow" in line) == (1, True)
    model.save_pretrained(model.name_or_path + "-sharp")
    status, line = dump("verify", worst, "--model", model.name_or_path + "-sharp")
    assert (status, line.startswith("the sampler is at fault")) == (1, True)
    comparison = diff(*(served(model, do_sample=True, max_new_tokens=8) for _ in "ab"))
    assert (comparison.ok, len(comparison.partings)) == (True, 1)


@pytest.mark.slow
def test_attention_is_judged_row_by_row_in_a_mixture_of_experts(checkpoint, served, dump):
    model = checkpoint("qwen3_moe", attn_implementation="eager")
    assert dump("verify", served(model, 100))[0] == 0
    model.model.layers[2].self_attn.o_proj.register_forward_hook(
        lambda _, __, output: output / 2 if output.shape[1] == 1 else output
    )
    assert dump("verify", served(model, 100)) == (
        1,
        "first divergence: layers.2.self_attn.o_proj.output",
    )


@pytest.mark.slow
def test_verify_passes_a_state_space_model_on_a_long_prompt(served, dump, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 300}
    sizes |= {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 32}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "attn_layer_indices": [1]}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("bamba", initializer_range=0.2, **sizes)
    )
    model.eval().save_pretrained(tmp_path / "bamba")
    folder = served(model, 280, ["model.layers.*", "lm_head"], max_new_tokens=1)
    assert dump("verify", folder, "--model", tmp_path / "bamba")[0] == 0
