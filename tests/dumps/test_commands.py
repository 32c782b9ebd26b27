import json

import pytest
import torch

import sgl_otel
from sgl_otel.cli import main
from sgl_otel.graph import gdebug, selftest
from tests.support.dumps import record_run


@pytest.fixture
def dump(capsys):
    def command(*arguments):
        status = main(["dump", *map(str, arguments)])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in arguments else out + err

    return command


def layers(bad_from=None):
    taps = {}
    for layer in range(4):
        x = torch.tensor([[1.0, 3.0], [-1.0, 1.0], [torch.inf, 8.0]]) * 10**layer
        if bad_from is not None and layer >= bad_from:
            x[1, 0] = torch.nan
        taps["rope_q", layer] = x
    return taps


@pytest.fixture
def runs(recorded, tmp_path):
    good = record_run(tmp_path / "good", [layers()] * 3, rows=2)
    return good, record_run(tmp_path / "bad", [layers(), layers(2), layers(0)], rows=2)


def test_show_keeps_real_rows_and_padding_apart(dump, runs):
    status, shown = dump("show", runs[0], "--step", 1, "--json")
    tap = shown["taps"][0]
    assert (status, shown["step"], shown["first_non_finite"]) == (0, 1, None)
    assert (tap["key"], tap["shape"], tap["dtype"]) == ("layers.0.rope_q", [3, 2], "float32")
    assert [tap["real"][name] for name in ("min", "max", "mean", "inf")] == [
        -1,
        3,
        pytest.approx(1),
        0,
    ]
    assert [tap["padding"][name] for name in ("max", "nan", "inf")] == [8, 0, 1]


def test_show_goes_to_the_first_bad_step_and_plots_it(dump, runs):
    _, text = dump("show", runs[1])
    assert "rope_q  ▁█!!" in text
    assert text.endswith("first NaN or Inf: layers.2.rope_q, row 1, step 1, rank 0\n")
    assert "rope_q  ▁▃▆█" in dump("show", runs[0])[1]


def test_show_reads_statistics_dumps_and_single_requests(dump, runs, tmp_path):
    stats = record_run(tmp_path / "stats", [layers(2)], rows=2, mode="stats")
    assert dump("show", stats, "--json")[1]["taps"] == dump("show", runs[1], "--json")[1]["taps"]
    shared = record_run(tmp_path / "shared", [layers(2)], request_ids=["a", "b"])
    assert "no NaN" in dump("show", shared, "--request", "a")[1]
    assert "layers.2.rope_q, row 1" in dump("show", shared, "--request", "b")[1]


def test_diff_exits_1_and_names_the_tap(dump, runs):
    status, text = dump("diff", *runs)
    assert status == 1
    assert "layer 2, rope_q, row 1, step 1, rank 0: -100 in A, nan in B" in text
    assert dump("diff", *runs, "--json")[1]["first_divergence"] == "layers.2.rope_q"
    status, same = dump("diff", runs[0], runs[0].as_uri(), "--json")
    assert (status, same["first_divergence"], same["ok"]) == (0, None, True)


def test_trace_ids_stand_for_their_dumps(dump, recorded):
    ids = []
    for last in (2.0, 3.0):
        with sgl_otel.region("R") as region:
            for value in (1.0, last):
                with gdebug.step():
                    gdebug.capture_tensor("x", torch.tensor([value]))
        ids.append(region.trace_id)
    with sgl_otel.region("EMPTY") as empty:
        sgl_otel.flush()
    source = ("--source", recorded.directory)
    status, result = dump("diff", ids[0], ids[1][:12], *source, "--json")
    assert (status, result["steps"], result["divergences"][0]["step"]) == (1, 2, 3)
    assert dump("show", ids[0], *source, "--json")[1]["step"] == 1
    assert "links to no dump" in dump("show", empty.trace_id, *source)[1]


def test_a_name_cannot_drive_the_terminal(dump, recorded, tmp_path):
    name = "\x1b[2J[red]x\n"
    a, b = (record_run(tmp_path / str(n), [{(name, 0): torch.tensor([n])}]) for n in (1, 2))
    for arguments in (("show", a), ("diff", a, b)):
        text = dump(*arguments)[1]
        assert "\x1b" not in text
        assert "\\x1b[2J[red]x↵" in text


def test_bad_input_exits_2_with_one_line(dump, runs, tmp_path):
    (tmp_path / "empty").mkdir()
    for arguments, cause in (
        (("show", tmp_path / "absent"), "does not exist"),
        (("show", tmp_path / "empty"), "holds no dumps"),
        (("show", runs[0], "--step", 9), "steps 0 to 2"),
        (("show", runs[0], "--request", "r"), "no request 'r'"),
        (("diff", *runs, "--rtol", "-1"), "rtol"),
        (("diff", runs[0], __file__), "not a safetensors file"),
    ):
        status, text = dump(*arguments)
        assert (status, text.count("\n"), cause in text) == (2, 1, True), text


@pytest.mark.slow
def test_selftest_on_a_cpu_passes_and_says_what_it_left_out(dump):
    status, report = dump("selftest", "--device", "cpu", "--json")
    statuses = [check["status"] for check in report["checks"]]
    assert (status, statuses.count("passed"), statuses.count("skipped")) == (0, 13, 5)


def test_selftest_exits_1_when_a_check_fails(dump, monkeypatch):
    monkeypatch.setattr(gdebug, "capture_tensor", lambda *_, **__: None)
    monkeypatch.setattr(selftest, "CHECKS", {"segments": selftest.replays.segments})
    status, text = dump("selftest", "--device", "cpu")
    assert status == 1
    assert "failed  segments: AssertionError: 3 steps gave 0 dumps" in text
    assert "the CUDA path was not checked" in text
