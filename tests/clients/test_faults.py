"""A fault in our own code never reaches the caller, and is counted."""

import contextvars
import importlib
import inspect
import pkgutil
import types

import pytest
import requests
import sglang as sgl

import sgl_otel
from tests.support.scripted import Failure

pytestmark = pytest.mark.filterwarnings("ignore:Error in stream_ex", "ignore:The parameter max_")

ASK = {"model": "m", "messages": [{"role": "user", "content": "Why?"}]}
PACKAGES = ("sgl_otel.integrations.clients", "sgl_otel.integrations.sglang_frontend")
# These make the library's own call, or hold the guard, so they cannot be inside it.
HOOKS = (
    *(
        "_request",
        "_send",
        "_iter_content",
        "_listen_to_content",
        "_close",
        "_follow",
        "_fail",
        "listen",
    ),
    *("Proxy.", "AsyncListen.", "_RawStream.", "Attempt.__e", "_StreamListener._closing"),
    *("Attempt.take", "_StreamListener.take"),
    *("ending_of", "attached.", "attach", "detach"),
    *("_TracedProgram.__call__", "_Overlay.", "_within", "_streamed"),
    *("_TracedBackend.generate", "_TracedBackend.s", "_TracedBackend.role_end"),
    *("state_of", "dry_run"),
    *("execute", "end_turn", "fork", "run_program", "run_batch", "send", "submit", "run_worker"),
    *("LiveSpan.__enter__", "LiveSpan.__exit__", "LiveSpan.leave", "RecordingSpan.end"),
)


@sgl.function
def forking(s):
    s.begin_debug_region("R")
    s += sgl.user("Why?")
    with s.copy() as other:
        other += sgl.assistant(sgl.gen("aside"))
    s += sgl.assistant(sgl.gen("answer", json_schema="{}"))
    s.end_debug_region()


@sgl.function(num_api_spec_tokens=32)
def speculative(s):
    s.begin_debug_region("R")
    s += sgl.user("Why?")
    s += sgl.assistant(sgl.gen("answer", stop="\n"))


def our_functions():
    """The functions and methods of the two integrations, and those they import from the rest."""
    found = set()
    for package in map(importlib.import_module, PACKAGES):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            for value in vars(importlib.import_module(module.name)).values():
                members = vars(value).values() if inspect.isclass(value) else [value]
                found |= {inspect.unwrap(f) for f in members if inspect.isfunction(f)}
    ours = [f for f in found if f.__module__.startswith(("sgl_otel.int", "sgl_otel.spans"))]
    return sorted((f for f in ours if not f.__qualname__.startswith(HOOKS)), key=repr)


def break_function(function, patch):
    """Swaps the body, so every reference to it is broken. Returns the list of its calls."""
    calls = []
    cells = ", ".join(function.__code__.co_freevars) or "_"
    source = f"""
def outer({cells}):
    def broken(*args, **kwargs):
        {cells if function.__code__.co_freevars else "pass"}
        _calls.append(1)
        raise ZeroDivisionError("injected")
"""
    [outer] = [c for c in compile(source, "<fault>", "exec").co_consts if inspect.iscode(c)]
    [code] = [c for c in outer.co_consts if isinstance(c, types.CodeType)]
    patch.setitem(function.__globals__, "_calls", calls)
    patch.setattr(function, "__code__", code)
    return calls


@pytest.mark.slow
def test_a_fault_in_any_one_function(
    server, endpoint, client, openai_backend, tmp_path, monkeypatch
):
    monkeypatch.setattr("sgl_otel._setup.EXIT_HOOK_SECONDS", 0.1)  # A fault can strand work.

    def finished(state):
        state.stream_executor.worker.join()
        return state.stream_executor.variables, repr(state.stream_executor.error_)

    def workload():
        seen = [finished(forking.run(backend=endpoint, stream=s)) for s in (False, True)]
        seen += [finished(speculative.run(backend=backend)) for backend in backends]
        server.reply(Failure(400, "refused"))
        seen.append(finished(failing.run(backend=endpoint)))
        server.replies.clear()
        with sgl_otel.region("R"):
            seen.append(client.chat.completions.create(**ASK).to_dict())
            seen += [c.to_dict() for c in client.chat.completions.create(**ASK, stream=True)]
            client.chat.completions.create(**ASK, stream=True).close()
            for stream in (False, True):
                body = {"text": "Why?", "stream": stream}
                seen.append(requests.post(f"{server.url}/generate", json=body, stream=True).text)
        return seen

    @sgl.function
    def failing(s):
        s.begin_debug_region("R")
        s += sgl.gen("answer")

    backends = [openai_backend(server.url, chat=is_chat) for is_chat in (False, True)]
    sgl_otel.configure(enabled=False)
    expected, struck, escaped = workload(), 0, []
    for function in our_functions():
        sgl_otel.configure(directory=tmp_path)
        with pytest.MonkeyPatch.context() as patch:
            calls = break_function(function, patch)
            try:
                is_unharmed = contextvars.copy_context().run(workload) == expected
            except ZeroDivisionError:
                is_unharmed = False
        if not is_unharmed or (calls and not sgl_otel.flush(timeout=0).dropped):
            escaped.append(function.__qualname__)
        struck += bool(calls)

    assert not escaped, ", ".join(escaped)
    assert struck > 70
