"""The CUDA double. Tests that take `device` hold it to what a real GPU does."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import cuda
from tests.support.dumps import breaks_cuda
from tests.support.waiting import eventually


def pinned(size):
    return torch.zeros(size, pin_memory=True)


def captured(forward, **options):
    forward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = forward()
    return graph, result


def in_thread(function):
    with ThreadPoolExecutor(1, thread_name_prefix="other") as pool:
        return pool.submit(function).result()


class TestTensors:
    def test_they_are_plain_and_say_where_they_are(self, device):
        x = torch.arange(6.0, device="cuda")
        made = [x, x + 1, x.view(2, 3).t(), x.view(torch.uint8), x.new_ones(2), x[x > 2]]
        made += [torch.tensor([1], device=device), torch.ones(1).cuda(), torch.ones(1).to(x)]
        made += [in_thread(lambda: torch.zeros_like(x)), torch.empty(0, device=0)]
        with device:
            made += [torch.nn.Linear(1, 1).weight.data, torch.tensor([1])]
        for tensor in made:
            assert type(tensor) is torch.Tensor
            assert (tensor.is_cuda, tensor.is_cpu, tensor.device) == (True, False, device)
        for tensor in (x.cpu(), torch.zeros_like(x, device="cpu"), pinned(1)):
            assert (tensor.is_cuda, tensor.device.type) == (False, "cpu")
        assert pinned(4)[1:].is_pinned()
        assert x.to(device) is x

    def test_misuse_raises_at_once_and_is_not_sticky(self, device):
        x = torch.ones(3, device=device)
        with pytest.raises(TypeError, match="numpy"):
            x.numpy()
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(3)
        with pytest.raises(RuntimeError, match="size"):
            x + torch.ones(2, device=device)
        with pytest.raises(RuntimeError, match="dtype"):
            torch.amax(x, 0, out=torch.empty((), dtype=torch.int64, device=device))
        assert (x * torch.tensor(2)).tolist() == [2, 2, 2]

    def test_reductions_write_into_views_of_a_byte_buffer(self, device):
        buffer = torch.zeros(64, dtype=torch.uint8, device=device).view(torch.float32)
        x = torch.tensor([[1.0, 2.0], [3.0, torch.nan]], device=device)
        low, high = buffer.as_strided((2, 2), (2, 1)).unbind(1)
        torch.aminmax(x, dim=1, out=(low, high))
        with pytest.raises(RuntimeError, match="same strides"):
            torch.aminmax(x, dim=1, out=(buffer.narrow(0, 4, 2), high))
        resized = torch.sum(x, 0, out=torch.empty(0, device=device))
        assert buffer[:5].nan_to_num(9).tolist() == [1, 2, 9, 9, 0]
        assert resized.nan_to_num(9).tolist() == [4, 9]

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_a_module_gives_what_it_gives_on_the_host(self, device, mode):
        model = torch.nn.Sequential(
            torch.nn.Embedding(9, 8), torch.nn.TransformerEncoderLayer(8, 2, 16)
        ).eval()
        ids = torch.tensor([[1, 2, 8]])
        wanted = model(ids)
        model.to(device)
        with mode():
            found = model(ids.to(device))
        assert found.is_cuda
        torch.testing.assert_close(found.cpu(), wanted, rtol=1e-3, atol=1e-3)

    def test_a_seed_repeats_its_numbers(self, device):
        def draw():
            torch.manual_seed(0)
            return (torch.randn(4, device=device) + torch.empty(4, device=device).normal_()).cpu()

        assert torch.equal(draw(), draw())


class TestStreams:
    def test_a_copy_to_pinned_memory_lands_later_with_no_further_call(self, device):
        x, host = torch.ones(4, device=device), pinned(4)
        array = host.numpy()
        with cuda.host_ahead():
            host.copy_(x, non_blocking=True)
            assert not (array == 1).any()
            assert not torch.cuda.current_stream().query()
        eventually(lambda: (array == 1).all())

    def test_a_copy_to_pageable_or_strided_memory_waits(self, device):
        x = torch.ones(4, device=device)
        for host in (torch.zeros(4), pinned(8)[::2]):
            torch.cuda._sleep(40_000_000)
            assert host.copy_(x, non_blocking=True).tolist() == [1] * 4

    def test_a_copy_from_pinned_memory_reads_it_when_it_runs(self, device):
        late, early = torch.zeros(2, 1, device=device)
        host, pageable = pinned(1), torch.zeros(1)
        early.copy_(pageable, non_blocking=True)
        with cuda.host_ahead():
            late.copy_(host, non_blocking=True)
            host[0] = pageable[0] = 5
        assert (late.item(), early.item()) == (5, 0)

    @pytest.mark.parametrize(
        ("side_waits", "main_waits", "wanted"), [(1, 1, 1), (0, 1, 0), (1, 0, 2)]
    )
    def test_a_missing_wait_gives_the_wrong_value(self, gpu, side_waits, main_waits, wanted):
        x, host = torch.zeros(1, device="cuda"), pinned(1)
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with gpu.held():
            x.fill_(1)
            if side_waits:
                side.wait_stream(main)
            with torch.cuda.stream(side):
                host.copy_(x, non_blocking=True)
            if main_waits:
                main.wait_event(side.record_event())
            x.fill_(2)
            assert host.isnan().all()
        torch.cuda.synchronize()
        assert host.item() == wanted
        assert gpu.copied_to_host == {side: 4}

    def test_a_wait_for_a_held_device_fails_the_test(self, gpu):
        with gpu.held(), pytest.raises(AssertionError, match="waited"):
            torch.ones(1, device="cuda").item()

    @pytest.mark.parametrize("is_recorded", [False, True])
    def test_memory_freed_under_another_stream_is_poison(self, gpu, is_recorded):
        x, side = torch.ones(1, device="cuda"), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with gpu.held(side):
            with torch.cuda.stream(side):
                y = x + 1
            if is_recorded:
                x.record_stream(side)
            del x
            torch.ones(1, device="cuda").item()
        side.synchronize()
        assert y.isfinite().item() == is_recorded

    def test_each_thread_has_a_current_device_and_leaves_a_record(self, gpu):
        assert not torch.cuda.is_initialized()
        with torch.cuda.device(1):
            assert torch.ones(1, device="cuda").device.index == 1
            event = torch.cuda.current_stream().record_event()
            assert in_thread(torch.cuda.current_device) == 0
            in_thread(event.synchronize)
        assert torch.cuda.current_device() == 0
        assert gpu.touched == {threading.current_thread().name: {1}, "other_0": {0, 1}}

    def test_pinned_memory_is_counted_in_powers_of_two(self, gpu):
        array = torch.empty(1025, dtype=torch.uint8, pin_memory=True).numpy()
        assert gpu.pinned_bytes == 2048
        del array
        assert gpu.pinned_bytes == 0


@breaks_cuda
def test_an_assert_is_sticky_and_only_earlier_work_has_run(device):
    x, before, after = torch.ones(4, device=device), pinned(4), pinned(4)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((before, after)))  # freeing them would abort
    bad = x * torch.nan
    torch.multinomial(x, 1).item()  # loading a kernel may wait for the device
    with cuda.host_ahead():
        before.copy_(x, non_blocking=True)
        torch.multinomial(bad, 1)
        after.copy_(x, non_blocking=True)
        event = torch.cuda.current_stream().record_event()
    for call in (event.synchronize, event.query, torch.cuda.synchronize, x.cpu, x.zero_):
        with pytest.raises(RuntimeError, match="CUDA error"):
            call()
    assert (before.tolist(), after.tolist()) == ([1] * 4, [0] * 4)


def test_freeing_pinned_memory_after_an_error_fails_the_test():
    def program():
        host = pinned(1).copy_(x := torch.ones(1, device="cuda"), non_blocking=True)
        with pytest.raises(RuntimeError, match="CUDA error"):
            torch.multinomial(x * torch.nan, 1).item()
        del host

    with pytest.raises(AssertionError, match="aborts"), cuda.installed():
        program()


class TestGraphs:
    def test_a_capture_runs_nothing_and_freezes_host_values(self, device):
        x, scale = torch.zeros(1, device=device), torch.tensor(1.0)
        graph, _ = captured(lambda: x.add_(scale))
        assert x.item() == 1
        scale.fill_(100)
        graph.replay()
        graph.replay()
        assert x.item() == 3

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_view_operators_that_copy_are_replayed(self, device, mode):
        with mode():
            x = torch.zeros(2, 2, device=device)
            graph, results = captured(
                lambda: [x.t().reshape(4), x.t().flatten(), x.t().contiguous(), x.t().to(int)]
            )
            x.copy_(torch.arange(4).view(2, 2))
            graph.replay()
            assert [each.flatten().tolist() for each in results] == [[0, 2, 1, 3]] * 4

    def test_a_replay_overwrites_what_a_later_graph_allocated_in_its_pool(self, device):
        x, pool = torch.ones(128, device=device), torch.cuda.graph_pool_handle()
        first, _ = captured(lambda: x.copy_(x * 1), pool=pool)
        second, kept = captured(lambda: x + 6, pool=pool)
        second.replay()
        assert kept[0].item() == 7
        first.replay()
        assert kept[0].item() != 7

    def test_a_graph_reads_poison_from_an_input_that_was_freed(self, gpu):
        inputs = [torch.ones(1, device="cuda")]
        graph, result = captured(lambda: inputs[0] + 1)
        inputs.clear()
        graph.replay()
        assert result.isnan().item()

    @pytest.mark.parametrize("is_forked", [False, True])
    def test_another_stream_is_captured_only_if_it_forks_from_the_capture(self, device, is_forked):
        x, side = torch.zeros(1, device=device), torch.cuda.Stream()

        def forward():
            if is_forked:
                side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                x.add_(1)
            if is_forked:
                torch.cuda.current_stream().wait_stream(side)

        torch.cuda.synchronize()
        graph, _ = captured(forward)
        for _ in range(5):
            graph.replay()
        torch.cuda.synchronize()
        assert x.item() == (6 if is_forked else 2)

    def test_a_copy_to_pinned_memory_is_replayed(self, device):
        x, host = torch.zeros(1, device=device), pinned(1)
        graph, _ = captured(lambda: host.copy_(x, non_blocking=True))
        x.fill_(3)
        graph.replay()
        torch.cuda.synchronize()
        assert host.item() == 3

    @pytest.mark.parametrize(
        "misuse", ["item", "cpu", "tolist", "host data", "foreign wait", "outside event", "fork"]
    )
    @breaks_cuda
    def test_what_breaks_a_capture(self, device, misuse):
        x, side = torch.ones(1, device=device), torch.cuda.Stream()
        event = torch.cuda.current_stream().record_event()

        def fork():
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                x.add_(1)

        calls = {
            "host data": lambda: torch.tensor([1.0], device=device),
            "foreign wait": lambda: in_thread(event.synchronize),
            "outside event": lambda: (event.wait(), x.add_(1)),
            "fork": fork,
        }
        with pytest.raises(RuntimeError, match="captur"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            (calls.get(misuse) or getattr(x, misuse))()

    def test_freeing_pinned_memory_breaks_a_capture(self, gpu):
        buffers = [pinned(1).copy_(torch.ones(1, device="cuda"), non_blocking=True)]
        with pytest.raises(RuntimeError, match="freed"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            buffers.clear()

    @breaks_cuda
    def test_a_thread_local_capture_allows_a_foreign_wait(self, device):
        x = torch.zeros(1, device=device)
        event = torch.cuda.current_stream().record_event()
        graph, _ = captured(
            lambda: (in_thread(event.synchronize), x.add_(1)), capture_error_mode="thread_local"
        )
        graph.replay()
        assert x.item() == 2


def test_with_unified_memory_a_device_model_takes_host_inputs():
    with cuda.installed(unified=True), torch.inference_mode():
        table = torch.nn.Embedding.from_pretrained(torch.arange(4.0)[:, None]).to("cuda")
        ids, output = torch.zeros(2, dtype=torch.int64), torch.zeros(2, 1)
        graph, hidden = captured(lambda: (rows := table(ids + 1), output.copy_(rows))[0])
        ids[1] = 2
        graph.replay()
        assert hidden.is_cuda
        assert hidden.numpy().tolist() == output.tolist() == [[1], [3]]
