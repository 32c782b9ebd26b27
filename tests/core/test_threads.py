"""A region passes into the threads and pools that it hands work to."""

import asyncio
import contextvars
import multiprocessing
import queue
import threading
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
from opentelemetry import trace

import sgl_otel
from sgl_otel import generation, region
from tests.support.programs import python

POOLS_IN_A_SCRIPT = """
import multiprocessing, sgl_otel
from concurrent.futures import ProcessPoolExecutor
sgl_otel.configure()

def ask(prompt):
    with sgl_otel.generation(prompt=prompt):
        return prompt * 2

if __name__ == "__main__":
    context = multiprocessing.get_context("%s")
    with sgl_otel.region("A"):
        executor, pool = ProcessPoolExecutor(1, context), context.Pool(1)
        print(executor.submit(ask, "a").result(), *pool.map(ask, "b"))
    print(executor.submit(ask, "x").result(), pool.apply(ask, ["y"]))
    with sgl_otel.region("B"):
        print(*executor.map(ask, "c"), *pool.imap(ask, "d"))
    executor.shutdown(), pool.close(), pool.join()
"""


def ask(prompt):
    with generation(prompt=prompt):
        return prompt


def prompts(source=None):
    found = sgl_otel.search(None, source, limit=None)
    return {each.name: sorted(call.prompt for call in each.generations) for each in found}


def test_a_pools_task_belongs_to_the_region_that_submitted_it(tracing):
    with ThreadPoolExecutor(1) as pool:
        with region("A"):
            assert list(pool.map(ask, "ab")) == ["a", "b"]
            contextvars.Context().run(pool.submit, ask, "of no region").result()
        pool.submit(ask, "of no region").result()
        with region("B"):
            pool.submit(ask, prompt="c").result()
    assert prompts() == {"A": ["a", "b"], "B": ["c"]}


def test_a_task_keeps_its_region_after_that_has_ended(tracing):
    ended = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with region("A"):
            pool.submit(lambda: ended.wait() and ask("late"))
        ended.set()
    assert prompts() == {"A": ["late"]}


def test_a_task_keeps_its_arguments_and_its_error(tracing):
    with region("A"), ThreadPoolExecutor(1) as pool:
        names = dict.fromkeys(["original", "pool", "function", "self", "fn"], 1)
        assert pool.submit(dict, **names).result() == names
        assert isinstance(pool.submit(int, "x").exception(), ValueError)


def test_run_in_executor_carries_the_region(tracing):
    async def main():
        with region("A"):
            await asyncio.get_running_loop().run_in_executor(None, ask, "a")
        await asyncio.get_running_loop().run_in_executor(None, ask, "of no region")

    asyncio.run(main())
    assert prompts() == {"A": ["a"]}


def test_every_method_of_a_multiprocessing_pool_carries_the_region(tracing):
    with region("A"), ThreadPool(1) as pool:
        contextvars.Context().run(pool.apply, ask, ["of no region"])
        pool.apply(ask, "a"), pool.map(func=ask, iterable="b"), pool.starmap(ask, ["c"])
        list(pool.imap(ask, "d")), list(pool.imap_unordered(ask, "e"))
        pool.map_async(ask, "f").get(), pool.starmap_async(ask, ["g"]).get()
    assert prompts() == {"A": list("abcdefg")}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_process_pools_task_belongs_to_the_region_that_submitted_it(method, tmp_path):
    (tmp_path / "app.py").write_text(POOLS_IN_A_SCRIPT % method)
    done = python("app.py", cwd=tmp_path)
    assert done.stdout.split() == ["aa", "bb", "xx", "yy", "cc", "dd"]
    assert prompts(tmp_path / ".sgl-otel") == {"A": ["a", "b"], "B": ["c", "d"]}


def test_a_bare_thread_is_in_its_regions_only_while_they_are_open(tracing):
    jobs = queue.Queue()

    class Worker(threading.Thread):
        def run(self):
            while job := jobs.get():
                ask(job)
                self.last_span = trace.get_current_span()
                jobs.task_done()

    worker = Worker()
    with region("outer"):
        with region("inner"):
            worker.start()
            jobs.put("a"), jobs.join()
        jobs.put("b"), jobs.join()
    with region("other"):
        jobs.put("of no region"), jobs.put(None), worker.join()
    assert prompts() == {"outer": ["a", "b"], "inner": ["a"], "other": []}
    assert worker.last_span is trace.INVALID_SPAN
    assert "run" not in vars(worker)


def test_work_that_keeps_scheduling_itself_does_not_pile_up_spans(tracing):
    spans, done = weakref.WeakSet(), threading.Event()

    def poll(left):
        with region("poll") as span:
            spans.add(span)
            if left:
                pool.submit(poll, left - 1)
            else:
                done.alive = len(spans)
                done.set()

    with ThreadPoolExecutor(1) as pool:
        poll(200)
        done.wait()
    assert done.alive < 10


def test_the_programs_own_context_variables_stay_behind(tracing):
    variable = contextvars.ContextVar("theirs", default="unset")
    variable.set("set")
    with region("A"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(variable.get).result() == "unset"


def test_shutdown_takes_the_hooks_away(tmp_path):
    def hooks():
        pools = ThreadPoolExecutor.submit, ProcessPoolExecutor.submit, multiprocessing.pool.Pool.map
        return [threading.Thread.start, *pools]

    before = hooks()
    sgl_otel.configure(directory=tmp_path)
    assert set(hooks()).isdisjoint(before)
    sgl_otel.shutdown()
    assert hooks() == before
