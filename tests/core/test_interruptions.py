"""Our code inside finalizers, signal handlers, abandoned generators and closing event loops."""

import asyncio
import functools
import gc
import signal
import sys
import traceback
import weakref
from contextlib import contextmanager

import pytest
from opentelemetry import trace

import sgl_otel
from sgl_otel import generation, region, traced
from sgl_otel.journal import unfinished
from tests.support.programs import script

FINALIZERS = """
import contextvars, gc, random, sgl_otel
from opentelemetry.sdk.trace import TracerProvider, export
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

provider = TracerProvider()
provider.add_span_processor(export.SimpleSpanProcessor(InMemorySpanExporter()))
sgl_otel.configure(tracer_provider=%s)

def stream():
    with sgl_otel.region("inside"):
        yield

class Request:
    def __init__(self):
        self.cycle, self.stream = self, sgl_otel.traced(stream)()
        next(self.stream)
    def __del__(self):
        with sgl_otel.region("closing"), sgl_otel.generation(prompt="bye"):
            pass

random.seed(1)
theirs = [contextvars.ContextVar(str(n)) for n in range(8)]
for n in range(400):
    Request()
    gc.set_threshold(gc.get_count()[0] + random.randrange(1, 9))
    for variable in theirs:
        variable.set([n])
    gc.set_threshold(700)
    assert [variable.get() for variable in theirs] == [[n]] * 8
gc.collect()
found = sgl_otel.search("closing", limit=None)
print(sum(len(each.generations) for each in found), sgl_otel.flush().dropped)
"""

READING_FINALIZERS = """
import contextvars, gc, sgl_otel
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
sgl_otel.configure()
tracer = TracerProvider().get_tracer("app")

class Garbage:
    def __init__(self):
        self.cycle = self
    def __del__(self):
        %s

def request(allocations):
    contextvars.ContextVar("another").set(1)
    with %s:
        gc.collect(0), Garbage()
        gc.set_threshold(gc.get_count()[0] + allocations)
    gc.set_threshold(700)
    assert trace.get_current_span() is trace.INVALID_SPAN

for allocations in range(1, 40):
    contextvars.Context().run(request, allocations)
"""


def ask(prompt):
    with generation(prompt=prompt):
        pass


def prompts():
    found = sgl_otel.search(limit=None)
    return {each.name: [call.prompt for call in each.generations] for each in found}


def stream(name="stream"):
    with region(name), region(f"{name} inner"):
        yield 1
        yield 2


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["None", "provider"])
def test_finalizers_may_run_while_the_program_sets_a_context_variable(provider, tmp_path):
    done = script(FINALIZERS % provider, cwd=tmp_path, env={"PYTHONMALLOC": "debug"})
    assert (done.stdout, done.stderr) == ("400 0\n", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("finalizer", "block"),
    [
        ("trace.get_current_span()", 'sgl_otel.region("R")'),
        ('sgl_otel.region("R").end()', 'tracer.start_as_current_span("theirs")'),
    ],
)
def test_finalizers_may_read_the_context_while_a_block_ends(finalizer, block, tmp_path):
    source = READING_FINALIZERS % (finalizer, block)
    assert script(source, cwd=tmp_path, env={"PYTHONMALLOC": "debug"}).stderr == ""


def test_a_generator_that_the_collector_closes_leaves_its_consumer_where_it_was(tracing):
    with region("consumer") as consumer:
        cycle = [stream()]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        gc.collect()
        assert trace.get_current_span() is consumer
    assert trace.get_current_span() is trace.INVALID_SPAN


@pytest.mark.parametrize("finish", [list, lambda items: items.close()])
def test_a_generator_that_ends_inside_a_later_region_leaves_that_one_current(finish, tracing):
    items = stream()
    next(items)
    with region("later") as later:
        finish(items)
        assert trace.get_current_span() is later
    assert trace.get_current_span() is trace.INVALID_SPAN


def test_a_context_manager_unwinds_what_its_block_left_open(tracing):
    @contextmanager
    def handling():
        with region("request"):
            yield

    with handling():
        items = stream()
        next(items)
    assert trace.get_current_span() is trace.INVALID_SPAN


def test_after_a_break_an_async_generators_region_is_current_nowhere(tracing, caplog):
    async def events():
        with region("stream"), region("stream inner"):
            yield 1
            yield 2

    async def main():
        async for _ in events():
            break
        for _ in range(3):
            await asyncio.sleep(0)
        assert trace.get_current_span() is trace.INVALID_SPAN
        ask("a")
        await asyncio.to_thread(ask, "b")

    asyncio.run(main())
    assert (prompts(), caplog.text) == ({"stream": [], "stream inner": []}, "")


def test_a_closed_generators_region_is_current_in_no_task_of_its_consumer(tracing):
    def items():
        with region("GENERATOR"):
            yield

    async def current():
        return trace.get_current_span()

    async def consume():
        with region("CONSUMER") as consumer:
            next(stream := items())
            task = asyncio.create_task(current())
            stream.close()
            assert await task is consumer

    asyncio.run(consume())


def test_a_task_keeps_the_region_that_made_it(tracing):
    async def main():
        with region("R"):
            task = asyncio.create_task(asyncio.to_thread(ask, "late"))
        await task

    asyncio.run(main())
    assert prompts() == {"R": ["late"]}


@pytest.mark.parametrize("in_cycle", [False, True])
def test_a_closing_loop_cleans_up_a_traced_async_generator_once(in_cycle, tracing, caplog):
    kept, cleanups = [], []

    @traced("stream")
    async def tokens():
        try:
            yield 1
        finally:
            await asyncio.sleep(0)
            cleanups.append(1)

    async def main():
        for _ in range(10):
            kept.append([tokens()])
            kept[-1].append(kept[-1])
            await anext(kept[-1][0])
        if in_cycle:
            kept.clear()
            gc.collect()
            await asyncio.sleep(0)  # The loop starts a task to close each one.
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    asyncio.run(main())
    assert [found.status for found in sgl_otel.search("stream", limit=None)] == ["ok"] * 10
    assert (len(cleanups), caplog.text) == (10, "")


def test_work_that_is_dropped_with_its_loop_still_ends(tracing, caplog):
    @traced("stream")
    async def tokens():
        yield 1
        await asyncio.Event().wait()

    @traced("task")
    async def work():
        async for _ in tokens():
            pass

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)  # asyncio reports the pending task itself.
    task = loop.create_task(work())
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    del task
    gc.collect()
    assert (prompts(), caplog.text) == ({"task": [], "stream": []}, "")


@pytest.mark.slow
def test_generators_that_are_half_read_at_exit_end_quietly(tmp_path):
    done = script(
        """
        import asyncio, sgl_otel
        sgl_otel.configure()

        def plain():
            with sgl_otel.region("plain"):
                yield

        @sgl_otel.traced
        async def events():
            yield

        kept = [plain(), sgl_otel.traced("traced")(plain)(), events()]
        next(kept[0]), next(kept[1])
        loop = asyncio.new_event_loop()
        loop.run_until_complete(asyncio.wait_for(anext(kept[2]), 30))
        loop.close()
        """,
        cwd=tmp_path,
    )
    found = sgl_otel.search(source=tmp_path / ".sgl-otel")
    assert sorted(each.name for each in found) == ["events", "plain", "plain", "traced"]
    assert done.stderr == ""


def test_a_traced_generator_keeps_no_item_and_no_argument_alive(tracing):
    class Tensor:
        pass

    @traced
    def batches(model):
        yield Tensor()

    model = Tensor()
    items, was_model = batches(model), weakref.ref(model)
    gc.disable()
    try:
        was_item = weakref.ref(next(items))
        assert was_item() is None
        del model, items
        assert was_model() is None
    finally:
        gc.enable()


class Limit(Exception):
    pass


def by_name(number, frame):
    raise Limit


def by_star(*_):
    raise TimeoutError


def forgetful(number, frame):
    del number, frame
    raise Limit


def one_shot(kind, number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise kind


@pytest.mark.slow
@pytest.mark.parametrize(
    ("handler", "folder_moves"),
    [
        (by_name, False),
        (by_star, True),
        (forgetful, False),
        (functools.partial(one_shot, ValueError), False),
    ],
)
def test_what_a_signal_handler_raises_in_our_code_reaches_the_program(
    handler, folder_moves, tmp_path, caplog
):
    """Raises the signal after each call of a built-in that recording makes, in turn."""

    def work():
        with region("R", {"a": [1]}) as span, generation(prompt="Q") as gen:
            gen.completion("A")
            span.add_event("e", {"n": 1})

    def signal_at_the_turn(frame, event, argument):
        nonlocal calls, place
        calls += event == "c_return"
        if calls == turn:
            sys.setprofile(None)
            place = "".join(traceback.format_stack(frame, 4))
            signal.raise_signal(signal.SIGUSR1)

    sgl_otel.configure(directory=tmp_path / "data", redact=str.strip)
    work()
    before, swallowed, turn = signal.getsignal(signal.SIGUSR1), [], 0
    gc.disable()  # Python itself discards what a handler raises during a collection.
    try:
        while True:
            calls, place, turn = 0, "", turn + 1
            signal.signal(signal.SIGUSR1, handler)
            if folder_moves:
                work()
                (tmp_path / "data").rename(tmp_path / str(turn))
            try:
                sys.setprofile(signal_at_the_turn)
                work()
                sys.setprofile(None)
            except (Limit, TimeoutError, ValueError):
                assert trace.get_current_span() is trace.INVALID_SPAN
                continue
            if calls < turn:
                break
            swallowed.append(place)
    finally:
        gc.enable()
        signal.signal(signal.SIGUSR1, before)
    assert not swallowed, swallowed[0]
    assert turn > 50
    assert not list(unfinished.open_spans(tmp_path / "data", running=True))
    assert "incomplete" not in caplog.text


def test_a_fault_in_the_programs_callback_is_still_contained(tmp_path):
    sgl_otel.configure(directory=tmp_path, redact=lambda text: by_name(0, None))
    with region("R"):
        ask("Q")
    assert sgl_otel.flush().dropped > 0
