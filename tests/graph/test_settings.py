import pytest
import torch

import sgl_otel
from sgl_otel.graph import gdebug
from tests.support.dumps import Recorded
from tests.support.programs import script


def run(steps=1):
    for _ in range(steps):
        with gdebug.step():
            for layer in range(5):
                gdebug.capture_tensor("rope_q", torch.ones(2), layer)
                gdebug.capture_tensor("mlp", torch.ones(2), layer)
            gdebug.capture_tensor("logits", torch.ones(2))


@pytest.fixture
def from_environment(monkeypatch, tmp_path):
    def configure(**variables):
        monkeypatch.setenv("SGLANG_GRAPH_DEBUG", "1")
        for name, value in variables.items():
            monkeypatch.setenv(f"SGLANG_GRAPH_DEBUG_{name}", str(value))
        sgl_otel.configure(directory=tmp_path / "data")
        return Recorded(tmp_path)

    return configure


@pytest.mark.parametrize(
    ("text", "layers"), [("0,1,2", [0, 1, 2]), ("0-3", [0, 1, 2, 3]), (" 1 , 3 - 9 ", [1, 3, 4])]
)
def test_layers_are_selected_and_taps_without_a_layer_stay(from_environment, text, layers):
    recorded = from_environment(LAYERS=text, NAMES="rope_*, logits")
    run()
    assert list(recorded.load()[0]) == [*(f"layers.{n}.rope_q" for n in layers), "logits"]


@pytest.mark.parametrize(
    ("variables", "steps"),
    [
        ({"STEPS": "1,4-5"}, [1, 4, 5]),
        ({"EVERY": 3}, [0, 3, 6]),
        ({"STEPS": "3-", "EVERY": 2}, [3, 5, 7]),
    ],
)
def test_steps_are_selected_and_keep_their_numbers(from_environment, variables, steps):
    recorded = from_environment(**variables)
    run(8)
    assert [dump.info.step for dump in recorded.load()] == steps


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("LAYERS", bad) for bad in ("a", "1,,2", "3-1", "-1", "1-", "1 2", "0;1", "1.5", "٣")),
        ("STEPS", "last"),
        ("NAMES", "q,,k"),
        ("EVERY", "0"),
        ("MODE", "fast"),
        ("KEEP", "-2"),
        ("WAIT", "maybe"),
        ("ARENA_BYTES", "lots"),
        ("DISK_BYTES", "0"),
    ],
)
def test_a_bad_variable_is_named(from_environment, name, value):
    with pytest.raises(sgl_otel.Error, match=f"SGLANG_GRAPH_DEBUG_{name}=.*use "):
        from_environment(**{name: value})


def test_an_argument_beats_its_variable(from_environment, tmp_path):
    from_environment(LAYERS="0", NAMES="mlp", DIR=tmp_path / "variable")
    gdebug.enable(layers=range(3, 5), directory=(tmp_path / "a b%20c").as_uri())
    run()
    gdebug.disable()
    (dump,) = Recorded(tmp_path / "a b%20c").load()
    assert list(dump) == ["layers.3.mlp", "layers.4.mlp"]
    assert not (tmp_path / "variable").exists()


def test_nothing_is_recorded_unless_dumps_are_on(tracing):
    run()
    assert not gdebug.enabled()
    assert Recorded(tracing).files() == []


def test_disabled_tracing_turns_dumps_off(from_environment, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    recorded = from_environment()
    run()
    assert list(recorded.directory.iterdir()) == []


def test_shutdown_restores_torch(from_environment):
    before = dict(vars(torch.cuda.CUDAGraph))
    from_environment()
    assert vars(torch.cuda.CUDAGraph)["replay"] is not before["replay"]
    sgl_otel.shutdown()
    assert dict(vars(torch.cuda.CUDAGraph)) == before


@pytest.mark.slow
def test_the_variable_and_taps_are_enough_for_plain_graphs(tmp_path):
    program = """
        import torch
        from tests.support import cuda
        cuda.install()
        import sgl_otel
        from sgl_otel.graph import gdebug

        def model(x):
            gdebug.capture_tensor("y", x * 2, layer_id=0)

        with sgl_otel.region("ENGINE"):
            model(torch.ones(7, device="cuda"))  # prefill
            static = torch.zeros(2, device="cuda")
            for _ in range(3):
                model(static)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                model(static)
            for value in (5, 6):
                static.fill_(value)
                graph.replay()
    """
    script(program, env={"SGLANG_GRAPH_DEBUG": 1, "SGL_OTEL_DIR": tmp_path})
    (region,) = sgl_otel.search("ENGINE", source=tmp_path)
    dumps = [sgl_otel.load_dump(uri) for uri in region.dumps]
    assert [(dump.info.mode, dump["layers.0.y"].tolist()) for dump in dumps] == [
        ("eager", [2] * 7),
        ("replay", [10, 10]),
        ("replay", [12, 12]),
    ]


@pytest.mark.slow
def test_without_torch_the_import_names_the_extra():
    done = script("import sys; sys.modules['torch'] = None; import sgl_otel.graph", check=False)
    assert "pip install '.[graph]' in a clone" in done.stderr.splitlines()[-1]
