import asyncio
import os
import stat
import sys
import threading

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import sgl_otel
from sgl_otel.graph import gdebug
from sgl_otel.graph.base.spec import CODES


def bits(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8)


def test_a_step_is_one_file_that_its_span_links_to(recorded):
    q = torch.randn(8, 4)
    with sgl_otel.region("R"), gdebug.step(key=8, rows=5, request_ids=["a", "b", "c", "d", "e"]):
        gdebug.capture_tensor("rope_q", q, layer_id=0)
        gdebug.capture_tensor("logits", q * 2)
    (path,), (span,) = recorded.files(), recorded.spans()
    assert path.name == "step-000000.rank0.safetensors"
    assert sgl_otel.search("R", source=recorded.directory)[0].dumps == [path.as_uri()]
    assert span.attributes["sgl.graph.mode"] == "eager"
    assert span.attributes["sgl.dump.bytes"] == path.stat().st_size
    assert stat.S_IMODE(path.stat().st_mode) == 0o600

    dump = sgl_otel.load_dump(span.attributes["sgl.dump.uri"])
    assert list(dump) == ["layers.0.rope_q", "logits"]
    assert torch.equal(dump["layers.0.rope_q"], q[:5])
    assert torch.equal(safetensors.torch.load_file(path)["layers.0.rope_q"], q)
    info = dump.info
    assert (info.trace_id, info.span_id) == (span.trace_id, span.span_id)
    assert (info.rank, info.rows, info.padded_rows, info.key) == (0, 5, 8, "8")
    assert [request.id for request in info.requests] == list("abcde")


def test_every_dtype_of_safetensors_comes_back_bit_for_bit(recorded):
    raw = torch.randint(0, 256, (3, 40), dtype=torch.uint8)
    tensors = {str(d): (raw % 2 if d is torch.bool else raw).view(d)[:, :5] for d in CODES}
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 4), "odd": raw[0, :3]}
    assert len(CODES) == 20
    with gdebug.step():
        for name, tensor in tensors.items():
            gdebug.capture_tensor(name, tensor)
    (path,) = recorded.files()
    with safetensors.safe_open(path, "pt") as stock:
        for name, tensor in tensors.items():
            wanted = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
            for got in (sgl_otel.load_dump(path)[name], stock.get_tensor(name)):
                assert (got.dtype, got.shape) == (tensor.dtype, tensor.shape)
                assert torch.equal(bits(got), bits(wanted)), name


def test_views_are_saved_as_the_values_they_show(recorded):
    x, z = torch.randn(4, 6, requires_grad=True), torch.randn(3, dtype=torch.complex64)
    views = {"t": x.t(), "step": x[::2, 1::3], "wide": x[0].expand(5, 6), "conj": z.conj()}
    views["neg"] = z.conj().imag
    with gdebug.step():
        for name, view in views.items():
            gdebug.capture_tensor(name, view)
    (dump,) = recorded.load()
    assert all(torch.equal(dump[name], view) for name, view in views.items())


def test_a_name_used_twice_keeps_both_values_despite_a_change_in_place(recorded):
    x = torch.ones(2)
    with gdebug.step():
        for name in ("x", "x", "x#2", "x"):
            gdebug.capture_tensor(name, x.add_(1))
    (dump,) = recorded.load()
    assert {key: int(t[0]) for key, t in dump.items()} == {"x": 2, "x#2": 3, "x#2#2": 4, "x#3": 5}


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(
    st.lists(
        st.text(st.characters(), min_size=1)
        | st.sampled_from(["../../evil", "/tmp/evil", "__metadata__", "a\0b", "\ud800", '"}']),
        min_size=1,
        max_size=5,
    )
)
def test_no_name_steers_a_path_or_ruins_the_file(recorded, names):
    with gdebug.step(key=names[0], request_ids=names[:1]):
        for at, name in enumerate(names):
            gdebug.capture_tensor(name, torch.tensor([at]))
    path = recorded.files()[-1]
    assert all(name.startswith("step-") for name in os.listdir(path.parent))
    assert sorted(map(int, safetensors.torch.load_file(path).values())) == list(range(len(names)))
    assert list(map(int, sgl_otel.load_dump(path).values())) == list(range(len(names)))


def test_a_tensor_that_cannot_be_stored_is_reported_and_the_rest_are_saved(recorded):
    with gdebug.step():
        gdebug.capture_tensor("wide", torch.ones(2, dtype=torch.complex128))
        gdebug.capture_tensor("sparse", torch.eye(2).to_sparse())
        gdebug.capture_tensor("meta", torch.ones(2, device="meta"))
        gdebug.capture_tensor("fine", torch.ones(2))
    (dump,), (span,) = recorded.load(), recorded.spans()
    assert list(dump) == ["fine"]
    assert [tap.key for tap in dump.info.skipped] == ["wide", "sparse", "meta"]
    assert (span.status, span.attributes["sgl.graph.taps_skipped"]) == ("error", 3)
    assert "complex128" in span.error


def test_a_step_that_raises_keeps_its_taps_and_its_error(recorded):
    def fail():
        with gdebug.step():
            gdebug.capture_tensor("x", torch.ones(2))
            raise KeyError("boom")

    with pytest.raises(KeyError):
        fail()
    (span,) = recorded.spans()
    assert span.attributes["error.type"] == "KeyError"
    assert list(sgl_otel.load_dump(span.attributes["sgl.dump.uri"])) == ["x"]


def test_taps_work_inside_and_outside_inference_mode_and_leave_gradients_alone(recorded):
    with torch.inference_mode(), gdebug.step():
        gdebug.capture_tensor("x", torch.ones(2))
    x = torch.ones(2, requires_grad=True)
    with gdebug.step():
        y = x * 3
        gdebug.capture_tensor("x", y)
    y.sum().backward()
    assert [dump["x"].tolist() for dump in recorded.load()] == [[1, 1], [3, 3]]
    assert x.grad.tolist() == [3, 3]


def test_threads_keep_their_steps_apart(recorded):
    barrier = threading.Barrier(4)

    def work(number):
        for _ in range(10):
            with sgl_otel.region(f"T{number}"), gdebug.step():
                for layer in range(3):
                    barrier.wait()
                    gdebug.capture_tensor("x", torch.full((4,), number), layer)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert len(recorded.files()) == 40
    for span in recorded.spans():
        values = torch.stack(list(sgl_otel.load_dump(span.attributes["sgl.dump.uri"]).values()))
        assert values.unique().tolist() == [int(span.attributes["sgl.region.name"][1])]


def test_a_task_that_outlives_its_step_starts_its_own(recorded):
    async def later():
        with gdebug.step():
            gdebug.capture_tensor("later", torch.ones(1))

    async def main():
        with gdebug.step():
            gdebug.capture_tensor("first", torch.ones(1))
            task = asyncio.create_task(later())
        await task

    asyncio.run(main())
    assert [list(dump) for dump in recorded.load()] == [["first"], ["later"]]


def test_taps_outside_any_step_are_gathered_into_steps(recorded):
    for step in range(6):
        for layer in range(2):
            gdebug.capture_tensor("x", torch.full((step + 1,), step), layer)
    dumps = recorded.load()
    assert [dump["layers.1.x"].tolist() for dump in dumps] == [[n] * (n + 1) for n in range(6)]


def test_a_program_that_marks_steps_is_told_that_other_taps_are_not_saved(recorded, caplog):
    gdebug.capture_tensor("warm_up", torch.ones(1))
    with gdebug.step():
        gdebug.capture_tensor("x", torch.ones(1))
    gdebug.capture_tensor("stray", torch.ones(1))
    assert [list(dump) for dump in recorded.load()] == [["x"]]
    assert caplog.text.count("outside gdebug.step()") == 1


def test_a_step_without_taps_says_so(recorded, caplog):
    with gdebug.step():
        pass
    assert recorded.files() == []
    assert recorded.spans()[0].attributes["sgl.graph.taps"] == 0
    assert "held no taps" in caplog.text


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: gdebug.capture_tensor("x", [1.0]), "list"),
        (lambda: gdebug.capture_tensor("", torch.ones(1)), "name"),
        (lambda: gdebug.capture_tensor("x", torch.ones(1), "3"), "layer_id"),
        (lambda: gdebug.capture_tensor("x", torch.ones(1), -1), "layer_id"),
        (lambda: gdebug.step(rows=-1).__enter__(), "rows"),
        (lambda: gdebug.step(request_ids="abc").__enter__(), "request_ids"),
        (lambda: gdebug.step(key=[8]).__enter__(), "hashable"),
        (lambda: gdebug.capturing(key={}).__enter__(), "hashable"),
    ],
)
def test_a_wrong_argument_is_named(recorded, call, named):
    with pytest.raises(sgl_otel.Error, match=named):
        call()


def test_a_dtensor_is_saved_as_this_ranks_shard(recorded, monkeypatch):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sharded = DTensor.from_local(torch.arange(4.0), init_device_mesh("cpu", (1,)), [Shard(0)])
        with gdebug.step():
            gdebug.capture_tensor("x", sharded)
    finally:
        dist.destroy_process_group()
    assert recorded.load()[0]["x"].tolist() == [0, 1, 2, 3]
