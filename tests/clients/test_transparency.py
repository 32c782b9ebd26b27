"""Tracing changes nothing that a program can see, even when our own code is broken."""

import gc
import inspect
import json
import weakref

import openai
import pytest
import sglang as sgl
from sglang.lang import interpreter, ir, tracer
from sglang.lang.backend import runtime_endpoint

import sgl_otel
from tests.support.programs import script
from tests.support.recorded import regions
from tests.support.scripted import Failure

pytestmark = [
    pytest.mark.filterwarnings("ignore:Error in stream_executor", "ignore:The parameter max_"),
    pytest.mark.timeout(120),
]
PREFIX = "You are a careful assistant who answers in a few words. " * 3
ASK = {"model": "m", "messages": [{"role": "user", "content": "Why?"}]}


@sgl.function
def plain(s, question):
    s.begin_debug_region("R")
    s += PREFIX
    s += question + sgl.gen("answer", stop="\n")
    s.end_debug_region()


@sgl.function
def forking(s, question):
    s.begin_debug_region("R")
    s += sgl.system(PREFIX)
    s += sgl.user(question)
    with s.copy() as other:
        other += sgl.assistant(sgl.gen("aside"))
    with s.var_scope("turn"):
        s += sgl.assistant(sgl.gen("answer"))
    return s["answer"].upper()


@sgl.function(num_api_spec_tokens=32)
def speculative(s, question):
    s.begin_debug_region("R")
    s += sgl.user(question)
    s += sgl.assistant(sgl.gen("answer", stop="\n"))


@sgl.function
def mistaken(s, question):
    s.begin_debug_region("R")
    s += 42


def seen(server, action):
    """All that the program and the server can tell of a run."""
    server.requests.clear()
    try:
        result = action()
    except Exception as error:
        result = repr(error)
    bodies = [{**request.body, "external_trace_header": None} for request in server.requests]
    return result, sorted(json.dumps(body, sort_keys=True) for body in bodies)


def of_state(state):
    if state.stream_executor.use_thread:
        state.stream_executor.worker.join()
    executor = state.stream_executor
    return executor.text_, executor.messages_, executor.variables, repr(executor.error_)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("kind", ["endpoint", "completions", "chat"])
def test_programs_behave_alike_on_and_off(server, endpoint, openai_backend, tmp_path, kind, fails):
    backend = endpoint if kind == "endpoint" else openai_backend(server.url, chat=kind == "chat")
    modes = [{"use_thread": False}]
    runs = [(p, mode) for p in (plain, forking, speculative, mistaken) for mode in modes]
    runs += [(plain, {}), (plain, {"stream": True}), (speculative, {}), (mistaken, {})]
    if fails:
        server.otherwise = lambda _: Failure(400, "refused")
        runs.remove((forking, modes[0]))  # A failed fork races with its join in SGLang itself.
    else:
        runs += [(forking, {}), (forking, {"stream": True})]

    def run_all():
        return [
            seen(server, lambda p=p, mode=mode: of_state(p.run("Why?", backend=backend, **mode)))
            for p, mode in runs
        ]

    sgl_otel.configure(enabled=False)
    expected = run_all()
    sgl_otel.configure(directory=tmp_path)

    assert run_all() == expected
    assert len(regions("R")) == len(runs)


@pytest.mark.parametrize("enabled", [False, True])
def test_the_cached_prefix_is_whole(server, endpoint, tmp_path, enabled):
    sgl_otel.configure(directory=tmp_path, enabled=enabled)
    plain.run_batch([["a"], ["b"]], backend=endpoint)

    assert server.requests[0].body == {"text": PREFIX, "sampling_params": {"max_new_tokens": 0}}


def test_a_fork_that_is_never_joined_still_lets_its_thread_go(endpoint, tracing):
    workers = []

    @sgl.function
    def program(s):
        s.begin_debug_region("R")
        forks = s.fork(2)
        forks[0].begin_debug_region("BRANCH")
        forks += sgl.gen("answer")
        workers.extend(fork.stream_executor.worker for fork in forks)

    program.run(backend=endpoint)
    for worker in workers:
        worker.join(10)

    assert not any(worker.is_alive() for worker in workers)


@pytest.mark.parametrize("program", [plain, forking, speculative])
def test_an_executor_is_freed_without_the_collector(server, openai_backend, tracing, program):
    gc.disable()
    try:
        state = program.run("Why?", backend=openai_backend(server.url, chat=False))
        state.stream_executor.worker.join()
        executor = weakref.ref(state.stream_executor)
        del state
        assert executor() is None
    finally:
        gc.enable()


def functions():
    owners = [interpreter, interpreter.StreamExecutor, interpreter.ProgramState, ir.SglGen]
    owners += [tracer, runtime_endpoint, openai.OpenAI, openai.AsyncOpenAI]
    return {
        (owner, name): value
        for owner in owners
        for name, value in vars(owner).items()
        if inspect.isfunction(value) and not name.endswith("_debug_region")
    }


def test_disabled_or_shut_down_the_functions_are_the_originals(endpoint, tmp_path):
    originals = functions()
    assert not any("patcher" in f.__code__.co_filename for f in originals.values())

    sgl_otel.configure(enabled=False)
    assert functions() == originals
    sgl_otel.configure(directory=tmp_path)
    assert functions() != originals
    sgl_otel.shutdown()
    assert functions() == originals
    assert plain.run("Why?", backend=endpoint)["answer"] == " ok"


@pytest.mark.parametrize("order", ["import sglang, openai; configure()", "configure()"])
@pytest.mark.slow
def test_configure_works_before_or_after_the_imports(server, tmp_path, order):
    source = f"""
        from sgl_otel import configure
        {order}
        import openai, sglang

        @sglang.function
        def program(s):
            s.begin_debug_region("R")
            s += sglang.gen("answer")
            client = openai.OpenAI(base_url="{server.url}", api_key="unused")
            client.chat.completions.create(**{ASK})

        program.run(backend=sglang.RuntimeEndpoint("{server.url}"))
    """
    script(source, env={"SGL_OTEL_DIR": tmp_path})

    [found] = sgl_otel.search("R", tmp_path)
    assert {span.name for span in found.generations} == {"gen answer", "chat m"}
