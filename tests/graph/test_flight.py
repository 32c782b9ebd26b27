import threading
from collections import Counter
from dataclasses import asdict
from functools import partial

import pytest
import safetensors.torch
import torch

import sgl_otel
from sgl_otel.dumps import diff
from sgl_otel.dumps.reader import DumpReader
from sgl_otel.dumps.records import BadRow
from sgl_otel.graph import gdebug
from sgl_otel.graph.batch import BatchRequest, batch_step
from sgl_otel.graph.replayable import capture_graph
from tests.support.dumps import record_run


def run(steps, bad_step=None, value=torch.nan, dtype=torch.float32):
    for step in range(steps):
        x = torch.ones(8, 4)
        x[6] = torch.nan  # padding
        with gdebug.step(rows=5):
            for layer in range(20):
                if (step, layer) == (bad_step, 17):
                    x[3, 1] = value
                gdebug.capture_tensor("rope_q", x.to(dtype), layer)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (torch.nan, torch.float32),
        (torch.inf, torch.bfloat16),
        (-torch.inf, torch.float16),
        (torch.nan, torch.float8_e4m3fn),
    ],
)
def test_a_bad_real_row_saves_the_last_steps_and_fails_its_span(recorded, value, dtype):
    gdebug.enable(mode="flight", keep=4)
    with sgl_otel.region("R"):
        run(15, bad_step=12, value=value, dtype=dtype)
    assert [dump.info.step for dump in recorded.load()] == [9, 10, 11, 12]
    (region,) = sgl_otel.search("R", source=recorded.directory)
    assert sorted(region.dumps) == [path.as_uri() for path in recorded.files()]
    (failed,) = [span for span in region.spans if span.status == "error"]
    assert failed.error == "NaN or Inf first at 'layers.17.rope_q', row 3, step 12, rank 0"
    assert failed.attributes["sgl.graph.bad.tap"] == "layers.17.rope_q"
    assert failed.attributes["sgl.graph.bad.row"] == 3


def test_nan_in_padding_saves_nothing_until_asked(recorded):
    gdebug.enable(mode="flight", keep=3)
    run(10)
    assert (recorded.files(), recorded.spans()) == ([], [])  # no region, so not even a span
    gdebug.save_recent()
    gdebug.save_recent()
    assert [dump.info.step for dump in recorded.load()] == [7, 8, 9]
    links = {span.attributes["sgl.dump.uri"] for span in recorded.spans("graph.save")}
    assert links == {path.as_uri() for path in recorded.files()}


def test_a_small_queue_shortens_the_history_and_says_so(recorded, caplog):
    gdebug.enable(mode="flight", keep=100, queue_bytes=6 * 20 * 128, wait=True)
    run(20, bad_step=19)
    assert [dump.info.step for dump in recorded.load()] == [16, 17, 18, 19]
    assert "room for 3 steps" in caplog.text


def test_statistics_mode_writes_no_tensors_and_still_names_the_bad_tap(recorded):
    gdebug.enable(mode="stats")
    run(2, bad_step=1)
    assert [safetensors.torch.load_file(path) for path in recorded.files()] == [{}, {}]
    assert [span.attributes.get("sgl.graph.bad.tap") for span in recorded.spans()] == [
        None,
        "layers.17.rope_q",
    ]
    first = diff(*recorded.files()).first_divergence
    assert (first.key, first.row, first.reason) == ("layers.17.rope_q", 3, "non-finite")
    with pytest.raises(sgl_otel.Error, match="dump show"):
        recorded.load()


def test_statistics_are_compared_with_full_dumps(recorded, tmp_path):
    x = torch.randn(4, 8)
    full = record_run(tmp_path / "full", [{"a": x, "b": x}])
    stats = record_run(tmp_path / "stats", [{"a": x, "b": x * 1.01}], mode="stats")
    assert [(d.key, d.reason) for d in diff(full, stats).divergences] == [("b", "statistics")]


def one_step(tensors, **arguments):
    with gdebug.step(**arguments):
        for name, tensor in tensors.items():
            gdebug.capture_tensor(name, tensor)


def bad_taps(recorded):
    return [span.attributes.get("sgl.graph.bad.tap") for span in recorded.spans()]


def numbers(recorded):
    return [int(path.name[5:11]) for path in recorded.files()]


CLEAN, NAN = torch.ones(2, 4), torch.tensor([[1.0] * 4, [1, 1, torch.nan, 1]])


def test_full_mode_marks_a_nan_in_a_real_row_and_not_in_padding(recorded):
    one_step({"x": NAN}, rows=1)
    one_step({"w": CLEAN, "x": NAN}, request_ids=["a", "b"], positions=[7, 9])
    clean, failed = recorded.spans()
    assert clean.status == "ok"
    assert failed.error.endswith("'x', row 1, step 1, rank 0, request 'b', position 9")
    assert recorded.load()[1].info.bad == BadRow("x", 1, "b", 9)


@pytest.mark.parametrize("mode", ["flight", "stats", "full"])
def test_minus_infinity_on_purpose_is_no_fault_but_nan_beside_it_is(recorded, mode):
    gdebug.enable(mode=mode)
    causal = torch.full((4, 4), -torch.inf).triu(1)
    one_step({"causal": causal, "logits": CLEAN})
    one_step({"causal": causal, "logits": CLEAN.log().log()})
    one_step({"causal": causal * 0, "logits": CLEAN})
    assert bad_taps(recorded) == [None, None, "causal"]


@pytest.mark.parametrize("mode", ["flight", "stats", "full"])
@pytest.mark.parametrize("is_replayed", [False, True])
def test_a_tap_past_the_arena_is_still_checked(device, recorded, mode, is_replayed):
    gdebug.enable(mode=mode, arena_bytes=2 * 256, keep=2)
    scale = torch.ones(4, 1, device=device)

    def forward():
        for layer in range(5):
            x = torch.ones(4, 16, device=device)
            gdebug.capture_tensor("x", x / scale if layer == 3 else x, layer)

    with gdebug.capturing():
        run_step = capture_graph(forward, device) if is_replayed else forward
    for row in (3, 1):  # padding, then a real row
        scale[row] = 0
        with gdebug.step(rows=3):
            run_step()
    assert bad_taps(recorded) == [None, "layers.3.x"]
    assert recorded.spans()[1].attributes["sgl.graph.bad.row"] == 1
    if mode == "flight":
        assert recorded.spans()[0].status == "ok"
        dump = recorded.load()[1]
        assert [tap.key for tap in dump.info.skipped] == [f"layers.{n}.x" for n in (2, 3, 4)]
        assert "checked but not kept" in dump.info.skipped[0].reason
        assert dump["layers.3.x.range"].tolist() == [[1, 1], [torch.inf] * 2, [1, 1]]
        assert dump["layers.1.x"].shape == (3, 16)


@pytest.mark.parametrize("limit", [{"arena_bytes": 1024}, {"queue_bytes": 1024}])
def test_a_step_of_many_pieces_that_full_mode_cannot_hold_is_checked(device, recorded, limit):
    gdebug.enable(**limit)
    inputs = [torch.ones(4, 32, device=device) for _ in range(6)]
    pieces = [
        capture_graph(partial(gdebug.capture_tensor, "x", x, layer), device)
        for layer, x in enumerate(inputs)
    ]
    inputs[5][2].fill_(torch.nan)
    with gdebug.step(rows=3):
        for piece in pieces:
            piece()
    (dump,) = recorded.load()
    assert dump.info.bad == BadRow("layers.5.x", 2)
    assert dump["layers.1.x"].shape == (3, 32)
    assert dump["layers.5.x.range"][2].isnan().all()


def test_a_step_larger_than_the_history_is_checked(recorded):
    gdebug.enable(mode="flight", queue_bytes=64)
    one_step({"x": NAN.repeat(1, 100)})
    (dump,) = recorded.load()
    assert (list(dump), dump.info.bad.row) == (["x.range"], 1)
    assert "SGLANG_GRAPH_DEBUG_QUEUE_BYTES" in dump.info.skipped[0].reason


def test_one_large_step_does_not_push_out_the_history(recorded):
    gdebug.enable(mode="flight", queue_bytes="4K")
    for x in (CLEAN, CLEAN.repeat(1, 100), NAN):
        one_step({"x": x})
    assert [list(dump) for dump in recorded.load()] == [["x"], ["x.range"], ["x"]]


def test_a_step_with_more_rows_than_the_pool_for_results_is_checked(recorded, monkeypatch):
    monkeypatch.setattr("sgl_otel.graph.base.device._RESULT_BYTES", 128)
    gdebug.enable(mode="flight")
    one_step({"w": CLEAN.repeat(100, 1), "x": NAN.repeat(100, 1)})
    assert bad_taps(recorded) == ["x"]


def test_a_stalled_disk_leaves_no_step_unchecked(recorded, monkeypatch):
    gdebug.enable(mode="flight", keep=2, queue_bytes=4 * 64)
    moving, write = threading.Event(), safetensors.serialize_file
    monkeypatch.setattr(safetensors, "serialize_file", lambda *a: moving.wait(60) and write(*a))
    with sgl_otel.region("R"):
        for step in range(200):
            one_step({"x": NAN if step == 1 else CLEAN, "y": NAN if step == 199 else CLEAN})
    moving.set()
    assert [tap for tap in bad_taps(recorded) if tap] == ["x", "y"]
    assert (len(recorded.spans()), sgl_otel.flush().dropped) == (200, 0)


def test_a_lasting_nan_is_saved_once_and_again_after_its_dumps_are_deleted(recorded):
    gdebug.enable(mode="flight", keep=2)
    for step in range(30):
        one_step({"x": NAN if step >= 3 else CLEAN})
    assert numbers(recorded) == [2, 3]
    assert bad_taps(recorded) == [None] + ["x"] * 27
    assert recorded.spans()[-1].attributes["sgl.dump.dropped"] == "repeat"
    for path in recorded.files():
        path.unlink()
    one_step({"x": NAN})
    assert numbers(recorded) == [29, 30]


def test_a_lasting_nan_that_cannot_be_written_is_logged_once(recorded, tmp_path, caplog):
    (tmp_path / "file").touch()
    gdebug.enable(mode="flight", directory=tmp_path / "file" / "dumps")
    for _ in range(3):
        one_step({"x": NAN})
        assert recorded.files() == []
    assert caplog.text.count("NaN or Inf first") == 1


def test_a_request_that_stays_bad_between_other_steps_is_saved_once(recorded):
    gdebug.enable(mode="flight", keep=1)
    for step in range(6):
        one_step({"x" if step else "w": NAN}, request_ids=["a", "b"])
        one_step({"x": CLEAN}, request_ids=["c", "d"])
    one_step({"x": NAN}, request_ids=["c", "d"])
    assert numbers(recorded) == [0, 12]


def test_a_nan_that_comes_and_goes_is_saved_five_times(recorded):
    gdebug.enable(mode="flight", keep=1)
    for step in range(40):
        one_step({"x": NAN if step % 2 else CLEAN})
    assert numbers(recorded) == [1, 3, 5, 7, 9]


def test_deleted_dumps_give_their_budget_back(recorded):
    gdebug.enable(disk_bytes="150K")
    for _ in range(2):
        one_step({"x": torch.zeros(16, 1024)})
    recorded.files()[1].unlink()
    one_step({"x": torch.zeros(16, 1024)})
    assert numbers(recorded) == [0, 2]


def test_a_bad_step_over_the_disk_budget_keeps_its_ranges(recorded):
    gdebug.enable(mode="flight", disk_bytes="4K")
    one_step({"x": NAN.repeat(1, 1000)})
    (dump,) = recorded.load()
    assert list(dump) == ["x.range"]
    assert "SGLANG_GRAPH_DEBUG_DISK_BYTES" in dump.info.skipped[0].reason


def test_an_exception_in_a_step_finds_the_history_on_disk(recorded):
    gdebug.enable(mode="flight", keep=3)
    for _ in range(5):
        one_step({"x": CLEAN})

    def fail():
        with gdebug.step():
            gdebug.capture_tensor("x", CLEAN)
            raise MemoryError

    with pytest.raises(MemoryError):
        fail()
    dumps = map(sgl_otel.load_dump, sorted(recorded.directory.rglob("*.safetensors")))  # no flush
    assert [(d.info.step, d.info.error) for d in dumps] == [
        (3, None),
        (4, None),
        (5, "MemoryError"),
    ]


@pytest.mark.parametrize("mode", ["flight", "stats"])
def test_untraced_requests_are_checked_and_cost_no_span_while_clean(recorded, mode):
    gdebug.enable(mode=mode, keep=2)
    with sgl_otel.region("R") as region:
        pass

    def serve(x, context=None):
        requests = [BatchRequest("a", 1, context), BatchRequest("b", 1)]
        with batch_step(requests, positions=torch.tensor([4, 6])):
            gdebug.capture_tensor("x", x)

    serve(CLEAN)
    assert (recorded.spans(), recorded.files()) == ([], [])
    serve(NAN, region.context)
    spans = {span.trace_id == region.trace_id: span for span in recorded.spans()}
    assert (spans[True].status, spans[False].status) == ("ok", "error")
    blamed = [spans[False].attributes[f"sgl.graph.bad.{what}"] for what in ("request", "position")]
    assert blamed == ["b", 6]
    assert numbers(recorded) == ([0, 1] if mode == "flight" else [1])


def test_a_large_batch_of_traced_requests_gets_its_spans_only_if_it_is_saved(recorded):
    gdebug.enable(mode="flight", keep=2)
    with sgl_otel.region("R") as region:
        pass
    x = torch.ones(20, 4)
    for step in range(5):
        x[7] = torch.nan if step >= 3 else 1
        with batch_step([BatchRequest(str(n), 1, region.context) for n in range(20)]):
            gdebug.capture_tensor("x", x)
    spans = [(span.attributes["sgl.graph.step"], span.status) for span in recorded.spans()]
    assert Counter(spans) == {(2, "ok"): 20, (3, "ok"): 19, (3, "error"): 1, (4, "error"): 1}
    links = {span.attributes["sgl.dump.uri"] for span in recorded.spans("graph.save")}
    assert links == {recorded.files()[0].as_uri()}
    assert {request.trace_id for request in recorded.load()[0].info.requests} == {region.trace_id}


@pytest.mark.parametrize("mode", ["flight", "full"])
def test_a_grid_has_a_row_for_each_token_and_its_padding_slots_are_not_checked(recorded, mode):
    gdebug.enable(mode=mode)
    x, positions = torch.ones(2, 3, 4), [[-1, 0, 1], [0, 1, 2]]
    x[0, 0] = torch.nan
    one_step({"x": x}, positions=positions)
    x[1, 2] = torch.nan
    one_step({"x": x}, positions=positions, request_ids=["a", "b"])
    assert bad_taps(recorded) == [None, "x"]
    assert recorded.load()[-1].info.bad == BadRow("x", 5, "b", 2)


@pytest.mark.parametrize("is_replayed", [False, True])
def test_the_devices_statistics_are_those_of_the_tensors(device, recorded, is_replayed):
    x = torch.randn(6, 3, 8, generator=torch.Generator().manual_seed(0))
    x[1, 0, 0], x[2, 1, 1], x[5], x[4, 0, 0] = torch.nan, -torch.inf, torch.nan, 3e38
    kinds = (torch.bfloat16, torch.float16, torch.float64, torch.float8_e5m2, torch.complex64)
    tensors = {str(dtype): x.to(dtype) for dtype in kinds}
    tensors |= {"t": x.permute(0, 2, 1), "weight": x[0], "scalar": x[0, 0, 0], "empty": x[:0]}
    tensors |= {"ids": torch.arange(6), "mask": x > 0, "grid": x.reshape(1, 6, 24)}
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}

    def forward():
        for layer in range(2):
            for name, tensor in tensors.items():
                gdebug.capture_tensor(name, tensor, layer)

    summaries = []
    for options in ({}, {"mode": "stats"}, {"mode": "stats", "arena_bytes": 1024}):
        gdebug.enable(directory=recorded.directory / str(len(summaries)), **options)
        with gdebug.capturing():
            run_step = capture_graph(forward, device) if is_replayed else forward
        with gdebug.step(rows=4):
            run_step()
        with DumpReader(str(recorded.files()[-1])) as reader:
            summaries.append({key: asdict(reader.summary(t)) for key, t in reader.taps.items()})
    wanted, *others = summaries
    assert len(wanted) == 2 * len(tensors)
    for got in others:
        assert got.keys() == wanted.keys()
        for key, parts in wanted.items():
            for part, values in parts.items():
                close = values and {
                    name: value and pytest.approx(value, rel=1e-5) for name, value in values.items()
                }
                assert got[key][part] == close, key
