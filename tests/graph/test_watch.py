import copy
import gc
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import msgspec
import pytest
import torch

import sgl_otel
from sgl_otel.graph import gdebug


@dataclass
class Result:
    logits: torch.Tensor


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = torch.nn.ReLU(inplace=True)
        self.unused = torch.nn.Identity()

    def forward(self, x, scale, *, extra):
        return self.mlp(x - 2) * scale, {"kv": (extra, None), "count": 3}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.Module()
        self.model.layers = torch.nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for layer in self.model.layers:
            x, _ = layer(x, 2, extra=x + 1)
        return Result(x)


class Plain:
    """As in mini-sglang: no nn.Module, and it works in place."""

    def forward(self, x):
        return x.add_(1)


class PlainList(Plain):
    def __init__(self, count):
        self.op_list = [Plain() for _ in range(count)]


class PlainModel:
    def __init__(self):
        self.layers, self.norm, self.owner = PlainList(2), Plain(), self

    def forward(self, x):
        for layer in self.layers.op_list:
            x = layer.forward(x)
        return self.norm.forward(x)


def keys_of(recorded, forward):
    with gdebug.step():
        forward(torch.ones(2))
    return recorded.load()[-1]


def test_tuples_dicts_and_keywords_are_unpacked_under_their_layer(recorded):
    model = Model()
    watch = gdebug.watch(model, "model.layers.*")
    names = ("input.0", "input.extra", "output.0", "output.1.kv.0")
    assert list(keys_of(recorded, model)) == [
        f"layers.{n}.{name}" for n in (0, 1) for name in names
    ]
    assert watch.paths == ["model.layers.0", "model.layers.1"]
    watch.remove()


def test_an_input_is_saved_before_the_module_changes_it(recorded):
    model = Model()
    with gdebug.watch(model, "**.0.mlp", ""):
        dump = keys_of(recorded, model)
    assert list(dump) == ["input", "layers.0.mlp.input", "layers.0.mlp.output", "output.logits"]
    assert dump["layers.0.mlp.input"].tolist() == [-1, -1]
    assert dump["layers.0.mlp.output"].tolist() == [0, 0]


@pytest.mark.parametrize("pattern", ["layers.[0-9]", "layers.*", "layers.op_list.*"])
def test_plain_objects_are_watched_and_restored(recorded, pattern):
    model = PlainModel()
    with gdebug.watch(model, pattern, "norm"):
        dump = keys_of(recorded, model.forward)
    assert {key: int(tensor[0]) for key, tensor in dump.items()} == {
        "layers.0.input": 1,
        "layers.0.output": 2,
        "layers.1.input": 2,
        "layers.1.output": 3,
        "norm.input": 3,
        "norm.output": 4,
    }
    assert vars(model.norm) == {}


def test_watched_taps_are_captured_into_a_graph(device, recorded):
    model, static, graph = PlainModel(), torch.zeros(2, device=device), torch.cuda.CUDAGraph()
    with gdebug.watch(model, "norm", inputs=False), torch.cuda.graph(graph):
        model.forward(static)
    static.fill_(10)
    graph.replay()
    assert recorded.load()[0]["norm.output"].tolist() == [13, 13]


def test_removing_leaves_the_model_as_it_was(recorded):
    model = Model()
    gdebug.watch(model, "**").remove()
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_a_watch_that_is_never_removed_does_not_keep_its_model_alive(recorded):
    model = PlainModel()
    gdebug.watch(model, "norm")
    reference = weakref.ref(model.norm)
    del model
    gc.collect()
    assert reference() is None


def test_a_watched_model_can_be_copied(recorded):
    model = Model()
    with gdebug.watch(model, "model.layers.1", inputs=False):
        assert "layers.1.output.0" in keys_of(recorded, copy.deepcopy(model))


def test_two_stacks_of_layers_keep_their_names(recorded):
    stack = torch.nn.Sequential(torch.nn.Identity())
    model = torch.nn.ModuleDict({"encoder": stack, "decoder": copy.deepcopy(stack)})
    with gdebug.watch(model, "*.0", inputs=False):
        dump = keys_of(recorded, lambda x: model["decoder"](model["encoder"](x)))
    assert list(dump) == ["layers.0.encoder.output", "layers.0.decoder.output"]


@pytest.mark.parametrize("ending", [gdebug.Watch.remove, lambda _: sgl_otel.shutdown()])
def test_a_tap_that_never_fired_is_reported(recorded, caplog, ending):
    gdebug.enable(layers=1)
    model = Model()
    watch = gdebug.watch(model, "model.layers.*.*")
    keys_of(recorded, model)
    assert watch.silent == ["model.layers.1.unused"]
    ending(watch)
    assert "never fired ('model.layers.1.unused')" in caplog.text


def test_a_pattern_that_matches_nothing_suggests_paths():
    with pytest.raises(sgl_otel.Error, match=r"'layers\.\*'.*model\.layers\.\d"):
        gdebug.watch(Model(), "layers.*")


class Sharing(torch.nn.Module):
    def __init__(self, rope):
        super().__init__()
        self.rope = rope

    def forward(self, x):
        return self.rope(x + 1)


def sharing_model():
    rope = torch.nn.Identity()
    return torch.nn.Sequential(*(Sharing(rope) for _ in range(3)))


@pytest.mark.parametrize(
    ("pattern", "options", "layers"),
    [("*.rope", {}, [0, 1, 2]), ("*.rope", {"layers": 1}, [1]), ("2.rope", {}, [2])],
)
def test_a_shared_modules_taps_carry_the_calling_layer(recorded, pattern, options, layers):
    gdebug.enable(**options)
    model = sharing_model()
    with gdebug.watch(model, pattern, inputs=False) as watch:
        dump = keys_of(recorded, model)
    assert {key: int(tensor[0]) for key, tensor in dump.items()} == {
        f"layers.{layer}.rope.output": layer + 2 for layer in layers
    }
    assert watch.silent == []
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@pytest.mark.slow
def test_a_shared_module_compiles_as_one_graph(recorded):
    model = sharing_model()
    with gdebug.watch(model, "*.rope", inputs=False):
        dump = keys_of(recorded, torch.compile(model, backend="aot_eager", fullgraph=True))
    assert list(dump) == [f"layers.{layer}.rope.output" for layer in range(3)]


class Owed(msgspec.Struct):
    value: object
    again: object = None


class Returning(torch.nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(x)


@pytest.mark.parametrize(
    ("wrap", "keys", "reported"),
    [
        (lambda x: Owed(Owed(x, x)), ["output"], None),
        (lambda x: Owed(x, x + 1), ["output.value", "output.again"], None),
        (lambda x: (x, object(), None, 3), ["output.0"], None),
        (lambda x: SimpleNamespace(x=x), [], "'output', a SimpleNamespace"),
        (lambda x: (x, SimpleNamespace(x=x)), ["output.0"], "'output.1', a SimpleNamespace"),
        (lambda x: (x, [[[[[x]]]]]), ["output.0"], "'output.1.0.0.0', a list"),
    ],
)
def test_a_value_that_cannot_be_unpacked_is_reported(recorded, caplog, wrap, keys, reported):
    model = Returning(wrap)
    with gdebug.watch(model, ""):
        assert list(keys_of(recorded, model)) == ["input", *keys]
    assert (f"cannot unpack {reported}" in caplog.text) if reported else not caplog.text
