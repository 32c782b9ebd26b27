"""Steps that hold several requests."""

import pytest
import torch

import sgl_otel
from sgl_otel.dumps import diff
from sgl_otel.dumps.series import TraceDumps
from sgl_otel.graph import gdebug
from sgl_otel.graph.batch import Request, batch_step, explicit_only

TOKENS = torch.arange(8.0)[:, None]
LOGITS = torch.tensor([[10.0], [20.0], [30.0]])


def prefill(tokens=TOKENS, rows=(2, 1, 3)):
    """Three requests, of which the second is not traced, padded to 8 tokens."""
    with sgl_otel.region("A") as a:
        pass
    with sgl_otel.region("C") as c:
        pass
    contexts = (a.context, None, c.context)
    with batch_step([Request(*each) for each in zip("abc", rows, contexts, strict=True)]):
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
        [3, 6],
    )
    own = {"layers.0.hidden": [3, 4, 5], "layers.1.hidden": [3, 4, 5], "logits": [30]}
    assert lists(sgl_otel.load_dump(path, request="c")) == own
    assert lists(sgl_otel.load_dump(path, "np", request=c.trace_id)) == own
    assert {key: len(t) for key, t in sgl_otel.load_dump(path).items()} == {
        "layers.0.hidden": 6,
        "layers.1.hidden": 6,
        "table": 16,
        "logits": 3,
    }
    with pytest.raises(sgl_otel.Error, match="no request 'z': its requests are 'a', 'b', 'c'"):
        sgl_otel.load_dump(path, request="z")


def test_rows_that_are_unknown_are_refused_not_guessed(recorded):
    prefill(rows=(None, None, None))
    with pytest.raises(sgl_otel.Error, match="which rows"):
        recorded.load(request="a")


def test_a_nan_fails_only_the_request_that_owns_the_row(recorded):
    gdebug.enable(mode="flight")
    a, c = prefill(TOKENS.where(TOKENS != 4, torch.nan))
    bad_rows = {s.parent_id: s.attributes.get("sgl.graph.bad.row") for s in recorded.spans()}
    assert bad_rows == {a.span_id: None, c.span_id: 4}


def test_traces_are_compared_by_their_own_rows(recorded):
    _, first = prefill()
    _, second = prefill(torch.tensor([9.0, 9, 9, 9, 3, 4, 7, 9])[:, None], rows=(3, 1, 3))
    a, b = (
        TraceDumps(region.trace_id, (path.as_uri(),))
        for region, path in zip((first, second), recorded.files(), strict=True)
    )
    found = diff(a, b).first_divergence
    assert (found.rows, found.request, found.count) == ((6,), "c", 1)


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
        with batch_step([Request("r", 1, context)], {"engine.mode": "decode"}):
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
