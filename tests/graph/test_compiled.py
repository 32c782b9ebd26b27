"""Real tracers and compilers."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend, EagerAndRecordGraphs
from torch.fx.experimental.proxy_tensor import make_fx

from sgl_otel.dumps import diff
from sgl_otel.graph import gdebug

pytestmark = pytest.mark.slow


class Layer(torch.nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number = number
        self.linear = torch.nn.Linear(8, 8)

    def forward(self, x):
        y = self.linear(x) * 2.3
        gdebug.capture_tensor("y", y.t(), self.number)
        y = y.clone().add_(1)
        gdebug.capture_tensor("y", y, self.number)
        gdebug.capture_tensor("x", x, self.number)  # ready first, so inductor moves it up
        return y.sin() * 1.7


@pytest.fixture
def model():
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch.nn.Sequential(Layer(0), Layer(1)).eval()


def taps_in(graph):
    return sum("sgl_otel" in str(node.target) for node in graph.nodes)


BUILDERS = {
    "make_fx": lambda model, x: make_fx(model)(x),
    "make_fx with fake tensors": lambda model, x: make_fx(
        model, tracing_mode="fake", _allow_non_fake_inputs=True
    )(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "aot_eager": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
    "inductor": lambda model, x: torch.compile(model, mode="reduce-overhead", fullgraph=True),
}


@pytest.mark.parametrize("builder", BUILDERS)
def test_a_graph_dumps_what_eager_code_does_in_the_same_order(recorded, model, builder):
    inputs = [torch.randn(4, 8) for _ in range(3)]
    with gdebug.capturing(key=4):
        graph = BUILDERS[builder](model, torch.zeros(4, 8))
    for function in (model, graph):
        for x in inputs:
            with gdebug.step(key=4):
                result = function(x)
    files, dumps = recorded.files(), recorded.load()
    assert [dump.info.mode for dump in dumps] == ["eager"] * 3 + ["compiled"] * 3
    assert list(dumps[-1]) == [f"layers.{n}.{name}" for n in (0, 1) for name in ("y", "y#2", "x")]
    assert diff(files[:3], files[3:]).ok
    gdebug.disable()
    torch.testing.assert_close(result, model(inputs[-1]))


def test_a_traced_graph_runs_no_model_python_and_dumps_its_new_input(recorded):
    calls = []

    def forward(x):
        calls.append(1)
        gdebug.capture_tensor("doubled", x * 2)
        return x

    static = torch.zeros(2)
    graph = make_fx(forward)(static)
    for value in (3, 4):
        static.fill_(value)
        with gdebug.step():
            graph(static)
    assert len(calls) == 1
    assert [dump["doubled"].tolist() for dump in recorded.load()] == [[6, 6], [8, 8]]


def test_taps_do_not_change_the_bits_that_inductor_computes_in_bf16(recorded, model):
    model, x = model.bfloat16(), torch.randn(32, 8).bfloat16()
    compiled = torch.compile(model, fullgraph=True)
    with gdebug.step():
        tapped = compiled(x)
    assert len(recorded.load()[0]) == 6
    gdebug.disable()
    assert torch.equal(tapped, compiled(x))


def test_one_graph_serves_every_batch_size_and_step(recorded, model):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for size in (2, 3, 5):
        with gdebug.step(rows=size - 1):
            compiled(torch.ones(size, 8))
    assert counter.frame_count == 1
    assert [len(dump["layers.1.x"]) for dump in recorded.load()] == [1, 2, 4]


def test_200_taps_keep_their_order(recorded, model):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def chain(x):
        for layer in range(200):
            x = x + 1
            gdebug.capture_tensor("x", x, layer)
        return x

    with gdebug.step():
        chain(torch.zeros(1))
    assert [int(x) for x in recorded.load()[0].values()] == list(range(1, 201))


def test_layers_that_are_compiled_one_by_one_keep_their_numbers(recorded, model):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def layer(x, number):
        gdebug.capture_tensor("in", x, number)
        gdebug.capture_tensor("out", x + 1, number)
        return x + 1

    x = torch.zeros(1)
    with gdebug.step():
        for number in range(20):
            x = layer(x, number)
    assert list(recorded.load()[0]) == [f"layers.{n}.{e}" for n in range(20) for e in ("in", "out")]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_graph_that_writes_to_views_of_one_kv_pool_keeps_its_taps(recorded, model, backend):
    def forward(x, k, v):
        gdebug.capture_tensor("before", k)
        k[0], v[0] = x, x + 1
        gdebug.capture_tensor("after", k)
        return k.sum() + v.sum()

    pool = torch.zeros(4, 2)
    with gdebug.step():
        torch.compile(forward, backend=backend, fullgraph=True)(torch.ones(2), pool[:3], pool[2:])
    (dump,) = recorded.load()
    assert [dump[key][:, 0].tolist() for key in dump] == [[0, 0, 0], [1, 0, 2]]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_gradients_pass_through_a_tapped_compiled_graph(recorded, model, backend):
    x = torch.randn(4, 8, requires_grad=True)
    with torch.enable_grad():
        with gdebug.step():
            result = torch.compile(model, backend=backend, fullgraph=True)(x)
            (tapped,) = torch.autograd.grad(result.sum(), x)
        assert len(recorded.load()[0]) == 6
        gdebug.disable()
        torch.testing.assert_close(tapped, torch.autograd.grad(model(x).sum(), x)[0])


@pytest.mark.parametrize(
    ("options", "nodes"), [(None, 0), ({}, 6), ({"layers": 1}, 3), ({"names": "x"}, 2)]
)
def test_only_selected_taps_add_nodes(recorded, model, options, nodes):
    gdebug.disable() if options is None else gdebug.enable(**options)
    backend, x = EagerAndRecordGraphs(), torch.ones(4, 8)
    torch.compile(model, backend=backend, fullgraph=True)(x)
    assert taps_in(backend.graphs[0].graph) == taps_in(make_fx(model)(x).graph) == nodes


def test_watch_works_under_fullgraph(recorded, model):
    gdebug.enable(names="*put")
    compiled, x = torch.compile(model, backend="aot_eager", fullgraph=True), torch.ones(4, 8)
    with gdebug.watch(compiled, "*.linear") as watch, gdebug.step():
        compiled(x)
    (dump,) = recorded.load()
    assert list(dump) == [f"layers.{n}.linear.{end}" for n in (0, 1) for end in ("input", "output")]
    assert torch.equal(dump["layers.0.linear.output"], model[0].linear(x))
    assert watch.silent == []


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_told_that_it_cannot_keep_taps(recorded, model, caplog):
    torch.jit.trace(model, torch.ones(4, 8), check_trace=False)
    assert "torch.jit.trace cannot keep taps" in caplog.text
    assert recorded.files() == []
