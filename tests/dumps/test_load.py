import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import sgl_otel
from sgl_otel.cli import main
from sgl_otel.dumps import DumpError, diff
from sgl_otel.graph.base.spec import CODES
from tests.support.dumps import record_run
from tests.support.programs import script

FIXTURES = Path(__file__).parents[1] / "fixtures/dumps"
SAMPLE = FIXTURES / "v1-full.safetensors"


def test_format_1_stays_readable():
    dump = sgl_otel.load_dump(SAMPLE)
    assert list(dump) == ["layers.0.q", "layers.1.q", "table"]
    assert dump["layers.1.q"].dtype == torch.bfloat16
    assert dump["layers.1.q"].tolist() == [[0, 2], [4, 6], [8, 10]]
    assert sgl_otel.load_dump(SAMPLE, request="b")["layers.0.q"].tolist() == [[4, 5]]
    assert len(sgl_otel.load_dump(SAMPLE, padding=True)["layers.0.q"]) == 4
    assert len(dump["table"]) == 6
    assert diff(SAMPLE, FIXTURES / "v1-stats.safetensors").ok


def test_format_2_stays_readable():
    dump = sgl_otel.load_dump(FIXTURES / "v2-full.safetensors", request="a")
    assert (dump.info.token_ids, dump.info.positions) == ((11, 12, None), (1, 2, 9))
    assert (dump.info.requests[0].prefix_ids, dump.info.requests[0].sampled) == ((10,), 13)
    assert dump.info.model["sections"] == {"qkv_proj": [[2, 1], [1, 2], [1, 2]]}
    assert dump["layers.1.q"].tolist() == [[0, 2], [4, 6]]
    assert main(["dump", "show", str(FIXTURES / "v2-stats.safetensors")]) == 0


def test_format_3_stays_readable():
    dump = sgl_otel.load_dump(FIXTURES / "v3-flight.safetensors", padding=True)
    drafting, victim = dump.info.requests
    assert (drafting.accepted, drafting.sampled, drafting.prompt_tokens) == ((0, 2), 14, 2)
    assert (victim.id, dump.info.bad.row, dump.info.others[0].id) == ("c", 3, "b")
    assert dump["layers.0.q"][:3].tolist() == [[0, 1], [2, 3], [4, 5]]
    assert dump["layers.0.q.others.range"].tolist() == [[6, 7], [10, 11]]


@pytest.mark.slow
def test_reading_needs_no_torch():
    program = f"""
        import sys
        sys.modules["torch"] = None
        import sgl_otel
        from sgl_otel.cli import main
        assert sgl_otel.load_dump({str(SAMPLE)!r}, "np")["layers.1.q"].dtype.name == "bfloat16"
        assert main(["dump", "show", {str(SAMPLE)!r}]) == 0
        assert main(["dump", "diff", {str(SAMPLE)!r}, {str(SAMPLE)!r}]) == 0
        assert main(["dump", "selftest"]) == 2
        sgl_otel.load_dump({str(SAMPLE)!r})
    """
    last = script(program, check=False).stderr.splitlines()[-1]
    assert "torch is not installed: run pip install '.[graph]'" in last


def test_numpy_sees_the_values_that_torch_does(recorded, tmp_path):
    values = torch.tensor([[0.5, 1.0], [2.0, 4.0]])
    tensors = {str(d): values.to(d) for d, code in CODES.items() if code != "F4"}
    fp4 = torch.tensor([[0x21], [0x64]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    (path,) = record_run(tmp_path / "run", [tensors | {"fp4": fp4}]).rglob("*.safetensors")
    arrays = sgl_otel.load_dump(path, "np")
    for name, tensor in tensors.items():
        wanted = tensor.to(torch.complex64).numpy()
        assert np.array_equal(arrays[name].astype(np.complex64), wanted), name
    assert arrays["fp4"].astype(float).tolist() == values.tolist()


def test_a_missing_foreign_or_newer_file_is_explained(tmp_path):
    safetensors.numpy.save_file({"weight": np.ones(2)}, tmp_path / "weights")
    torch.save(torch.ones(2), tmp_path / "pickle")
    newer = SAMPLE.read_bytes().replace(b'"sgl_otel.version":"1"', b'"sgl_otel.version":"9"')
    (tmp_path / "newer").write_bytes(newer)
    for name, advice in {
        "absent": "does not exist",
        ".": "is a folder",
        "weights": "not written by sgl_otel",
        "pickle": "not a safetensors file",
        "newer": "format 9.*upgrade",
    }.items():
        with pytest.raises(DumpError, match=advice):
            sgl_otel.load_dump(tmp_path / name)
    with pytest.raises(sgl_otel.Error, match="framework='jax'"):
        sgl_otel.load_dump(SAMPLE, "jax")


def test_a_file_cut_at_any_byte_is_said_to_be_cut(tmp_path):
    whole = SAMPLE.read_bytes()
    for size in range(len(whole)):
        (tmp_path / "cut").write_bytes(whole[:size])
        with pytest.raises(DumpError, match="cut short"):
            sgl_otel.load_dump(tmp_path / "cut")


def test_moved_dumps_are_found_under_their_new_root(recorded, tmp_path, monkeypatch):
    for value in (1, 2):
        record_run(tmp_path / "old", [{"x": torch.tensor(value)}])
    uris = [span.attributes["sgl.dump.uri"] for span in recorded.spans()]
    new = Path(shutil.move(tmp_path / "old", tmp_path / "new"))
    assert [int(sgl_otel.load_dump(uri, root=new)["x"]) for uri in uris] == [1, 2]
    run_folder = new / uris[0].split("/")[-2]
    assert int(sgl_otel.load_dump(uris[0], root=run_folder)["x"]) == 1
    with pytest.raises(DumpError, match="root"):
        sgl_otel.load_dump(uris[1], root=run_folder)  # it has a file of that name, of another run
    monkeypatch.setenv("SGLANG_GRAPH_DEBUG_DIR", str(new))
    assert int(sgl_otel.load_dump(uris[1])["x"]) == 2
