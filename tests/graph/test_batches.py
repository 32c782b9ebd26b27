"""Steps that hold several requests."""

import pytest
import safetensors.torch
import torch

import sgl_otel
from sgl_otel.dumps import diff
from sgl_otel.dumps.reader import DumpReader
from sgl_otel.dumps.series import TraceDumps
from sgl_otel.graph import gdebug
from sgl_otel.graph.batch import BatchRequest, batch_step, explicit_only
from sgl_otel.graph.replayable import capture_graph

TOKENS = torch.arange(8.0)[:, None]
LOGITS = torch.tensor([[10.0], [20.0], [30.0]])


def prefill(tokens=TOKENS, rows=(2, 1, 3)):
    """Three requests, of which the second is not traced, padded to 8 tokens."""
    with sgl_otel.region("A") as a:
        pass
    with sgl_otel.region("C") as c:
        pass
    contexts = (a.context, None, c.context)
    with batch_step([BatchRequest(*each) for each in zip("abc", rows, contexts, strict=True)]):
        gdebug.capture_tensor("hidden", tokens, 0)
        gdebug.capture_tensor("hidden", tokens, 1)
        gdebug.capture_tensor("table", torch.ones(16))
        gdebug.capture_tensor("logits", LOGITS)
    return a, c


def lists(dump):
    return {key: tensor.flatten().tolist() for key, tensor in dump.items()}


def test_each_traced_request_gets_a_span_and_only_its_own_rows(recorded):
    a, c = prefill()
    (path,), spans = recorded.files(), {span.parent_id: span for span in recorded.spans()}
    assert spans.keys() == {a.span_id, c.span_id}
    attributes = spans[c.span_id].attributes
    assert attributes["sgl.dump.uri"] == path.as_uri()
    assert (attributes["sgl.graph.request.id"], attributes["sgl.graph.request.rows"]) == (
        "c",
        [2, 5],
    )
    own = {"layers.0.hidden": [3, 4, 5], "layers.1.hidden": [3, 4, 5], "logits": [30]}
    assert lists(sgl_otel.load_dump(path, request="c")) == own
    assert lists(sgl_otel.load_dump(path, "np", request=c.trace_id)) == own
    with pytest.raises(sgl_otel.Error, match="no request 'z': its requests are 'a', 'c'"):
        sgl_otel.load_dump(path, request="z")


def stored(path):
    return lists(safetensors.torch.load_file(path))


def test_a_dump_holds_only_the_traced_rows_unless_the_whole_batch_is_asked_for(recorded):
    prefill()
    hidden = [0, 1, 3, 4, 5]
    (path,) = recorded.files()
    assert stored(path) == {
        "layers.0.hidden": hidden,
        "layers.1.hidden": hidden,
        "logits": [10, 30],
    }
    assert [tap.key for tap in sgl_otel.load_dump(path).info.skipped] == ["table"]
    path.unlink()
    gdebug.enable(whole_batch=True)
    prefill()
    sizes = {key: len(values) for key, values in stored(*recorded.files()).items()}
    assert sizes == {"layers.0.hidden": 8, "layers.1.hidden": 8, "table": 16, "logits": 3}


def test_a_request_that_runs_alone_does_not_bring_the_kv_pool_into_its_dump(recorded):
    with sgl_otel.region("R") as region, batch_step([BatchRequest("a", 8, region.context)]):
        gdebug.capture_tensor("hidden", TOKENS)
        gdebug.capture_tensor("pool", torch.ones(100, 2))
    assert list(stored(*recorded.files())) == ["hidden"]


def decoding(traced, private=""):
    with sgl_otel.region("R") as region:
        pass
    requests = [
        BatchRequest(
            name, 1, region.context if name in traced else None, is_private=name in private
        )
        for name in "abcd"
    ]
    return batch_step(requests, token_ids=torch.arange(70, 75), padded_rows=5)


def decode(x, traced, private="", name="x"):
    with decoding(traced, private):
        gdebug.capture_tensor(name, x)


ROWS = torch.arange(15.0).view(5, 3)
"""Request a has the values 0 to 2, b has 3 to 5, and so on. The fifth row is padding."""


def test_a_flight_save_holds_the_faulty_and_the_traced_rows_and_ranges_for_the_rest(recorded):
    gdebug.enable(mode="flight")
    decode(ROWS, traced="c")
    decode(ROWS.where(ROWS != 1, torch.inf), traced="c")
    before, bad = recorded.files()
    assert stored(before) == {"x": [6, 7, 8, 0, 1, 2], "x.others.range": [2, 4, 8, 8, 8, 8]}
    assert stored(bad)["x"] == [6, 7, 8, 0, torch.inf, 2]
    info = sgl_otel.load_dump(bad).info
    assert (info.bad.request, info.bad.row, info.token_ids) == ("a", 1, (72, None))
    assert [request.id for request in info.others] == ["b", "d"]
    traced = [s.attributes for s in recorded.spans() if "sgl.graph.request.id" in s.attributes]
    assert [attributes["sgl.graph.request.rows"] for attributes in traced] == [[0, 1]] * 2
    with pytest.raises(sgl_otel.Error, match="withholds the rows of 'b'"):
        sgl_otel.load_dump(bad, request="b")


@pytest.mark.parametrize("whole_batch", [False, True])
def test_nothing_is_kept_of_a_private_request_even_when_it_is_the_faulty_one(recorded, whole_batch):
    gdebug.enable(mode="flight", whole_batch=whole_batch)
    decode(ROWS.where(ROWS != 4, torch.inf), traced="ab", private="b")
    (path,) = recorded.files()
    # The padding may still hold its token.
    kept = (
        {"x": [0, 1, 2, *range(6, 12)]}
        if whole_batch
        else {"x": [0, 1, 2], "x.others.range": [4, 8, 8, 8]}
    )
    assert stored(path) == kept
    info = sgl_otel.load_dump(path).info
    assert (info.bad.request, info.bad.row, 71 in info.token_ids) == ("b", None, False)


def test_a_step_saved_for_a_later_fault_names_its_own_bad_row(recorded):
    gdebug.enable(mode="flight", keep=2)
    lasting = ROWS.where(ROWS != 10, torch.inf)
    for x in (lasting, lasting):
        decode(x, traced="c")
    decode(ROWS.where(ROWS != 1, torch.inf), traced="c", name="y")
    dump = recorded.load()[1]
    assert (dump.info.step, dump.info.bad.request) == (1, "d")
    assert dump["x"][dump.info.bad.row].tolist() == [9, torch.inf, 11]


@pytest.mark.parametrize("how", ["eager", "replayed", "replayed past the arena"])
def test_statistics_are_of_the_traced_and_the_faulty_rows_alone(device, recorded, how):
    """From the mean of two embeddings and one of their tokens, the other token follows."""
    gdebug.enable(mode="stats", arena_bytes=64 if "arena" in how else None)
    static = ROWS.to(device, copy=True)

    def forward():
        for name in "xy":
            gdebug.capture_tensor(name, static)

    run = forward if how == "eager" else capture_graph(forward, device)
    for faulty in (None, 1, 4):
        static.copy_(ROWS if faulty is None else ROWS.where(faulty != ROWS, torch.inf))
        with decoding(traced="c", private="b"):
            run()
        with decoding(traced=""):
            gdebug.capture_tensor("x", ROWS)
    found = []
    for path in recorded.files():
        with DumpReader(str(path)) as reader:
            summary = reader.summary(reader.taps["y"])
            assert summary.padding is None
            ids, real = [request.id for request in reader.info.requests], summary.real
            found.append((ids, real.min, real.max, real.mean, real.bad_row))
    assert found == [(["c"], 6, 8, 7, None), (["c", "a"], 0, 8, 4.6, 1), (["c"], 6, 8, 7, None)]


def test_full_mode_checks_a_batch_that_it_does_not_write(recorded):
    decode(ROWS, traced="")
    assert (recorded.files(), recorded.spans()) == ([], [])
    decode(ROWS.where(ROWS != 4, torch.nan), traced="")
    (span,), (dump,) = recorded.spans(), recorded.load()
    assert span.attributes["sgl.graph.bad.request"] == dump.info.bad.request == "b"
    assert lists(dump) == {"x": []}


def test_the_bucket_is_the_engines_and_not_that_of_most_taps(recorded):
    gdebug.enable(whole_batch=True)
    with (
        sgl_otel.region("R") as region,
        batch_step([BatchRequest(n, 1, region.context) for n in "ab"], padded_rows=4),
    ):
        gdebug.capture_tensor("hidden", TOKENS[:4])
        for name in ("q_norm", "k_norm"):  # two heads a token
            gdebug.capture_tensor(name, TOKENS)
    assert lists(recorded.load(request="b")[0]) == {"hidden": [1]}


def test_a_watched_module_that_a_step_skips_is_reported_while_the_server_runs(recorded, caplog):
    model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Identity())
    with gdebug.watch(model, "*"):
        for forward in (model, model[0]):
            assert (recorded.files(), caplog.text) == ([], "")
            with batch_step([BatchRequest("a", 8)]):
                forward(TOKENS)
        recorded.files()
        assert "did not fire in step 1 ('1')" in caplog.text


def test_rows_that_are_unknown_are_refused_not_guessed(recorded):
    prefill(rows=(None, None, None))
    with pytest.raises(sgl_otel.Error, match="which rows"):
        recorded.load(request="a")


def test_a_nan_fails_only_the_request_that_owns_the_row(recorded):
    gdebug.enable(mode="flight")
    a, c = prefill(TOKENS.where(TOKENS != 4, torch.nan))
    bad_rows = {s.parent_id: s.attributes.get("sgl.graph.bad.row") for s in recorded.spans()}
    assert bad_rows == {a.span_id: None, c.span_id: 3}


def test_traces_are_compared_by_their_own_rows(recorded):
    _, first = prefill()
    _, second = prefill(torch.tensor([9.0, 9, 9, 9, 3, 4, 7, 9])[:, None], rows=(3, 1, 3))
    a, b = (
        TraceDumps(region.trace_id, (path.as_uri(),))
        for region, path in zip((first, second), recorded.files(), strict=True)
    )
    found = diff(a, b).first_divergence
    assert (found.rows, found.request, found.count) == ((5,), "c", 1)


def test_an_engine_writes_only_steps_with_a_traced_request(gpu, recorded):
    explicit_only()
    static, graph = torch.zeros(4, 1, device="cuda"), torch.cuda.CUDAGraph()
    gdebug.capture_tensor("profiling", static)
    with gdebug.capturing("decode"), torch.cuda.graph(graph):
        gdebug.capture_tensor("x", static + 1)
    graph.replay()
    with gdebug.step("decode"):
        graph.replay()
    with sgl_otel.region("R") as region:
        pass
    for context in (None, region.context):
        with batch_step([BatchRequest("r", 1, context)], {"engine.mode": "decode"}):
            with gdebug.step("decode"):
                graph.launch()
            gdebug.capture_tensor("logits", static[:1])
    (dump,), (span,) = recorded.load(request="r"), recorded.spans()
    assert lists(dump) == {"x": [1], "logits": [0]}
    assert (span.attributes["engine.mode"], span.attributes["sgl.graph.key"]) == ("decode",) * 2


@pytest.mark.parametrize("ids", [{7: 2, 9: 3}, [7, 7, 9, 9, 9], torch.tensor([7, 7, 9, 9, 9])])
def test_request_ids_of_a_plain_step_give_rows_too(recorded, ids):
    with gdebug.step(request_ids=ids):
        gdebug.capture_tensor("hidden", TOKENS)
    assert lists(recorded.load(request=9)[0]) == {"hidden": [2, 3, 4]}
