import asyncio
import contextvars
import inspect
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import trace

import sgl_otel
from sgl_otel import generation, region, traced
from tests.support.programs import script


def only(name, directory):
    (found,) = sgl_otel.search(name, source=directory)
    return found


def below(name, directory):
    return [span.name for span in only(name, directory).spans]


def test_regions_nest_and_name_what_is_below_them(tracing):
    with region("outer", {"user.tier": "free"}) as span:
        span.set_attribute("late", 3)
        with region("inner"), generation("answer", prompt="Q", model="m") as gen:
            gen.completion("A")
    outer, inner = only("outer", tracing), only("inner", tracing)
    assert (outer.attributes["user.tier"], outer.attributes["late"]) == ("free", 3)
    assert (inner.parent_id, inner.trace_id) == (outer.span_id, outer.trace_id)
    (answer,) = outer.generations
    assert (answer.name, answer.prompt, answer.completion) == ("gen answer", "Q", "A")
    assert answer.attributes["sgl.region.name"] == "inner"
    assert trace.get_current_span() is trace.INVALID_SPAN


def test_an_error_passes_through_and_marks_the_spans(tracing):
    with pytest.raises(KeyError), region("R"), generation(model="m", prompt="Q") as gen:  # noqa: PT012
        gen.chunk("half an ans")
        raise KeyError("boom")
    found = only("R", tracing)
    (failed,) = found.generations
    assert (found.status, found.error) == ("error", "KeyError: 'boom'")
    assert (failed.name, failed.completion) == ("text_completion m", "half an ans")
    assert failed.attributes["error.type"] == "KeyError"


def test_a_clean_exit_is_not_an_error(tracing):
    with pytest.raises(SystemExit), region("R"):
        raise SystemExit(0)
    assert only("R", tracing).status == "ok"


def test_a_call_outside_a_region_is_recorded_only_under_trace_all(tmp_path):
    for trace_all in (False, True):
        sgl_otel.configure(directory=tmp_path, trace_all=trace_all)
        with generation("g", prompt=str(trace_all)):
            pass
    assert [call.prompt for call in only(None, tmp_path).generations] == ["True"]


def test_a_run_that_recorded_nothing_can_be_searched(tracing):
    assert sgl_otel.search(None, source=tracing) == []


def test_threads_keep_their_regions_apart(tracing):
    def work(number):
        with region(f"T{number}"), generation(prompt=str(number)):
            pass

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(64)))
    found = sgl_otel.search("T*", source=tracing, limit=100)
    assert {r.name: [g.prompt for g in r.generations] for r in found} == {
        f"T{number}": [str(number)] for number in range(64)
    }


def test_tasks_keep_their_regions_apart(tracing):
    @traced("task")
    async def work(number):
        await asyncio.sleep(0)
        async with region(f"T{number}"):
            await asyncio.sleep(0)
        return number

    async def main():
        with region("main"):
            return await asyncio.gather(*map(work, range(5)))

    assert inspect.iscoroutinefunction(work)
    assert asyncio.run(main()) == list(range(5))
    tasks = sgl_otel.search("task", source=tracing)
    assert sorted(span.name for task in tasks for span in task.spans) == [f"T{n}" for n in range(5)]
    assert {task.parent_id for task in tasks} == {only("main", tracing).span_id}


def test_traced_works_bare_on_methods_and_before_configure(tmp_path):
    class Bot:
        @traced
        @classmethod
        def ask(cls, question):
            """Doc."""
            return question * 2

    assert Bot.ask("off") == "offoff"
    sgl_otel.configure(directory=tmp_path)
    assert (Bot.ask("a"), Bot.ask.__doc__) == ("aa", "Doc.")
    assert only(None, tmp_path).name.endswith("Bot.ask")


def test_a_traced_generator_is_current_only_while_it_runs(tracing):
    @traced("stream")
    def stream():
        with region("held across yields"):
            received = yield 1
            try:
                yield received
            except ValueError:
                region("caught").end()
        return "done"

    items = stream()
    assert next(items) == 1
    region("the consumer's").end()
    assert items.send("echo") == "echo"
    with pytest.raises(StopIteration, match="done"):
        items.throw(ValueError())
    assert below("stream", tracing) == ["held across yields", "caught"]
    assert below("held across yields", tracing) == ["caught"]
    assert only("stream", tracing).status == "ok"


def test_a_traced_async_generator_ends_when_closed_or_failed(tracing):
    @traced("stream")
    async def stream(fail):
        try:
            yield 1
            if fail:
                raise ValueError
            yield 2
        finally:
            await asyncio.sleep(0)
            region("cleanup").end()

    async def main():
        assert [item async for item in stream(False)] == [1, 2]
        abandoned = stream(False)
        await anext(abandoned)
        await abandoned.aclose()
        with pytest.raises(ValueError, match=r"^$"):
            [item async for item in stream(True)]

    asyncio.run(main())
    found = sgl_otel.search("stream", source=tracing)
    assert [(r.status, len(r.spans)) for r in found] == [("error", 1), ("ok", 1), ("ok", 1)]


def test_a_generators_region_that_ends_late_or_elsewhere_revives_nothing(tracing, caplog):
    def stream():
        with region("inner"):
            yield

    with region("outer"):
        late = stream()
        next(late)
    late.close()
    elsewhere = stream()
    contextvars.copy_context().run(next, elsewhere)
    elsewhere.close()
    assert trace.get_current_span() is trace.INVALID_SPAN
    assert (len(sgl_otel.search("inner", source=tracing)), caplog.text) == (2, "")


def test_ids_neither_use_nor_disturb_random(tracing):
    draws = []
    for _ in range(2):
        random.seed(42)
        region("R").end()
        draws.append(random.random())
    assert draws == [random.Random(42).random()] * 2
    assert len({found.trace_id for found in sgl_otel.search("R", source=tracing)}) == 2


def test_an_unsampled_region_does_no_work_on_content(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.5")
    seen = []
    sgl_otel.configure(directory=tmp_path, redact=lambda text: seen.append(text) or text)
    for number in range(200):
        with region("R"), generation(prompt=str(number)):
            pass
    found = sgl_otel.search("R", source=tmp_path, limit=200)
    assert 40 < len(found) < 160
    assert sorted(seen) == sorted(each.generations[0].prompt for each in found)


@pytest.mark.parametrize(
    "call",
    [
        lambda: region(""),
        lambda: region(3),
        lambda: region("R", ["a"]),
        lambda: generation("g", prompt=3),
        lambda: traced("")(print),
    ],
)
def test_wrong_arguments_raise(call, tracing):
    with pytest.raises(sgl_otel.Error, match="must be"):
        call()


def test_dir_lists_the_names_that_load_on_first_use():
    assert {"search", "load_dump", "forward_json_schema", "region"} <= set(dir(sgl_otel))


@pytest.mark.parametrize("how", ["", "sgl_otel.configure(enabled=False)", "sgl_otel.configure()"])
def test_off_loads_nothing_heavy_starts_no_thread_and_writes_no_file(how, tmp_path):
    done = script(
        f"""
        import sys, threading, sgl_otel
        {how}
        with sgl_otel.region("R") as span, sgl_otel.generation("g", prompt="Q") as gen:
            span.set_attribute("a", 1), gen.chunk("A"), gen.completion("A"), gen.usage(1, 2)
        assert sgl_otel.flush().sent == 0
        heavy = ["torch", "grpc", "outlines", "opentelemetry.sdk", "numpy", "sglang"]
        print([name for name in heavy if name in sys.modules], threading.active_count())
        """,
        cwd=tmp_path,
        env={"OTEL_SDK_DISABLED": how.endswith("()")},
    )
    assert (done.stdout, done.stderr) == ("[] 1\n", "")
    assert list(tmp_path.iterdir()) == []


def test_with_no_endpoint_no_connection_is_opened_and_no_provider_is_set(tmp_path):
    done = script(
        """
        import sys, threading, sgl_otel
        from opentelemetry import trace
        sys.addaudithook(lambda event, _: event == "socket.connect" and print(event))
        sgl_otel.configure()
        sgl_otel.region("R").end()
        print(sgl_otel.flush().pending, "grpc" in sys.modules, threading.active_count())
        print(type(trace.get_tracer_provider()).__name__)
        """,
        cwd=tmp_path,
    )
    assert done.stdout.split() == ["0", "False", "1", "ProxyTracerProvider"]
    assert only("R", tmp_path / ".sgl-otel").service == "sgl-otel"
