import itertools
import tracemalloc

import pytest
import torch

import sgl_otel
from sgl_otel.dumps import diff
from sgl_otel.graph import gdebug
from tests.support.dumps import record_run


@pytest.fixture
def run(recorded, tmp_path):
    torch.manual_seed(0)
    names = itertools.count()
    return lambda *steps, **options: record_run(tmp_path / f"run{next(names)}", steps, **options)


def changed(tensor, index, value):
    copy = tensor.clone()
    copy[index] = value
    return copy


def test_the_first_divergence_is_by_step_then_execution_order(run):
    x = torch.full((4, 3), 2.0)
    bad = changed(changed(x, (2, 1), 2.5), (3, 0), 9)
    good_step = {("z", 10): x, ("a", 2): x, "b": x}
    a = run(good_step, good_step, good_step)
    b = run(good_step, {("z", 10): x, ("a", 2): bad, "b": bad}, dict.fromkeys(good_step, bad))
    comparison = diff(a, b)
    assert [(d.key, d.step) for d in comparison.divergences] == [
        ("layers.2.a", 1),
        ("b", 1),
        ("layers.10.z", 2),
    ]
    first = comparison.first_divergence
    assert (first.index, first.rows, first.count) == ((2, 1), (2, 3), 2)
    assert (first.absolute_error, first.relative_error) == (0.5, 0.25)
    assert str(first).startswith("layer 2, a, row 2, step 1, rank 0: 2 in A, 2.5 in B")


@pytest.mark.parametrize(
    ("dtype", "rounding", "fault"),
    [
        (torch.float64, 1e-13, 1e-7),
        (torch.float32, 4e-6, 1e-3),
        (torch.float16, 1e-3, 1e-2),
        (torch.bfloat16, 8e-3, 0.1),
        (torch.float8_e4m3fn, 0.05, 0.9),
    ],
)
def test_tolerances_fit_the_dtype(run, dtype, rounding, fault):
    x = torch.randn(8, 64, dtype=torch.float64)
    a = run({"rounded": x.to(dtype), "wrong": x.to(dtype)})
    b = run({"rounded": (x * (1 + rounding)).to(dtype), "wrong": (x * (1 + fault)).to(dtype)})
    assert [found.key for found in diff(a, b).divergences] == ["wrong"]
    assert diff(a, b, rtol=2 * fault, atol=0.01).ok


def test_a_bf16_sum_in_another_order_is_no_divergence(run):
    x, w = torch.randn(8, 512).bfloat16(), torch.randn(512, 512).bfloat16()
    split = x[:, :256] @ w[:256] + x[:, 256:] @ w[256:]
    assert diff(run({"y": x @ w}), run({"y": split})).ok


@pytest.mark.parametrize(
    ("a", "b", "reason"),
    [
        ([2**60], [2**60 + 1], "values"),
        ([True], [False], "values"),
        (1.0, 2.0, "values"),
        ([1e-20], [2e-20], "values"),
        ([[-3e38, 1.0]], [[-3e38, 2.0]], "values"),
        ([1.0], [torch.nan], "non-finite"),
        ([torch.nan], [1.0], "non-finite"),
        ([torch.inf], [-torch.inf], "non-finite"),
        ([1.0], [1.0, 1.0], "shape"),
        ([torch.nan, torch.inf, 0.0], [torch.nan, torch.inf, -0.0], None),
    ],
)
def test_edge_values(run, a, b, reason):
    first = diff(run({"x": torch.tensor(a)}), run({"x": torch.tensor(b)})).first_divergence
    assert (first and first.reason) == reason


def test_padding_is_not_compared(run):
    x = torch.randn(8, 4)
    assert diff(run({"x": x[:5]}), run({"x": changed(x, 6, torch.nan)}, rows=5)).ok


def test_a_plain_replay_is_compared_over_the_rows_that_eager_has(device, recorded, run, tmp_path):
    x, graph = torch.randn(8, 4, device=device), torch.cuda.CUDAGraph()
    gdebug.enable(directory=tmp_path / "graph")
    with torch.cuda.graph(graph):
        gdebug.capture_tensor("x", x)
    graph.replay()
    assert diff(run({"x": x[:5]}), tmp_path / "graph").ok


def test_what_one_side_lacks_is_listed_and_steps_pair_by_number(run):
    steps = [{"x": torch.tensor(n)} for n in range(3)]
    a = run(*({**step, "only_a": step["x"]} for step in steps))
    comparison = diff(a, run(*({**step, "only_b": step["x"]} for step in steps), every=2))
    assert (comparison.ok, comparison.first_divergence, comparison.steps) == (False, None, 2)
    assert (comparison.only_in_a, comparison.only_in_b) == (("only_a",), ("only_b",))
    assert [name[-24:] for name in comparison.steps_only_in_a] == ["000001.rank0.safetensors"]


def test_a_folder_of_several_runs_is_refused(recorded, tmp_path):
    for _ in range(2):
        folder = record_run(tmp_path / "both", [{"x": torch.ones(1)}])
    with pytest.raises(sgl_otel.Error, match="several runs"):
        diff(folder, folder)


def test_memory_follows_one_tensor_not_the_file(run):
    x = torch.randn(64, 1024)
    a, b = (run({("x", layer): x * scale for layer in range(100)}) for scale in (1, 2))
    tracemalloc.start()
    assert len(diff(a, b).divergences) == 100
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 25 * x.nbytes
