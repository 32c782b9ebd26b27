"""However a stream or a raw response ends, its span ends too, with what had arrived."""

import asyncio
import contextlib
import gc
import threading

import openai
import pytest

import sgl_otel
from tests.support.recorded import generation, has
from tests.support.scripted import HANG_UP, Events, chat_stream, delta

pytestmark = [pytest.mark.usefixtures("tracing"), pytest.mark.timeout(60)]

ASK = {"model": "m", "messages": [{"role": "user", "content": "Why?"}]}
STREAM = {**ASK, "stream": True}


def ended(text, outcome, status="ok"):
    found = generation()
    assert (found.completion, found.status) == (text, status)
    return has(found, {"sgl.stream.outcome": outcome})


def run_async(server, use):
    async def main():
        client = openai.AsyncOpenAI(base_url=server.url, api_key="unused")
        try:
            with sgl_otel.region("R"):
                await use(client.chat.completions)
        finally:
            with contextlib.suppress(RuntimeError):  # The oldest httpx objects to an open stream.
                await client.close()

    asyncio.run(main())


def test_a_stream_is_the_clients_own_and_may_outlive_its_region(server, client):
    server.reply(chat_stream(0.1, "a", 0.1, "b"))
    with sgl_otel.region("R"):
        stream = client.chat.completions.create(**STREAM)

    assert type(stream) is openai.Stream
    assert next(stream).choices[0].delta.content == "a"
    assert len(list(stream)) == 3
    assert ended("ab", "completed")
    found = generation()
    assert 0.1 <= found.attributes["gen_ai.response.time_to_first_chunk"] < found.duration
    assert has(found, {"gen_ai.request.stream": True, "gen_ai.usage.output_tokens": 3})


def test_a_closed_stream_has_what_the_caller_read(server, client):
    server.reply(chat_stream("a", "b"))
    with sgl_otel.region("R"), client.chat.completions.create(**STREAM) as stream:
        next(stream)

    assert ended("a", "abandoned")
    assert stream.response.is_closed


def test_leaving_at_the_finish_reason_is_not_abandoning(client):
    with sgl_otel.region("R"), client.chat.completions.create(**STREAM) as stream:
        next(chunk for chunk in stream if chunk.choices[0].finish_reason)

    assert ended(" ok", "completed")


@pytest.mark.parametrize(("reads", "text"), [(0, None), (1, " o")])
def test_a_dropped_stream(client, reads, text):
    with sgl_otel.region("R"):
        stream = client.chat.completions.create(**STREAM)
    for _ in range(reads):
        next(stream)
    del stream
    gc.collect()

    assert ended(text, "abandoned")


def test_a_stream_that_is_open_at_shutdown_is_recorded_and_still_works(client, tracing):
    with sgl_otel.region("R"):
        stream = client.chat.completions.create(**STREAM)
    next(stream)
    sgl_otel.configure(directory=tracing)

    assert next(stream).choices[0].delta.content == "k"
    assert ended(" o", "abandoned")


@pytest.mark.parametrize("fault", [HANG_UP, {"error": {"message": "overloaded"}}])
def test_a_broken_stream_raises_what_it_would_untraced(server, client, fault):
    server.otherwise = lambda _: Events([delta("a"), fault])
    with pytest.raises(Exception, match=r"overloaded|onnection") as untraced:
        list(client.chat.completions.create(**STREAM))
    with sgl_otel.region("R"), pytest.raises(untraced.type):
        list(client.chat.completions.create(**STREAM))

    assert ended("a", "failed", "error")
    assert str(untraced.value) in generation().error


def test_the_stream_helper(server, client):
    server.reply(chat_stream(delta("a", role="assistant"), "b"))
    with sgl_otel.region("R"), client.chat.completions.stream(**ASK) as stream:
        next(event for event in stream if event.type == "content.delta")

    assert ended("a", "abandoned")


def _raw(completions, options):
    result = completions.with_raw_response.create(**options).parse()
    list(result)


def _lines(completions, options):
    with completions.with_streaming_response.create(**options) as response:
        assert " o" in "".join(response.iter_lines())


def _parsed(completions, options):
    with completions.with_streaming_response.create(**options) as response:
        list(response.parse())


@pytest.mark.parametrize("options", [ASK, STREAM], ids=["whole", "stream"])
@pytest.mark.parametrize("read", [_raw, _lines, _parsed])
def test_raw_responses(client, read, options):
    with sgl_otel.region("R"):
        read(client.chat.completions, options)

    assert ended(" ok", "completed" if options is STREAM else None)
    assert generation().attributes["gen_ai.usage.input_tokens"] == 11


def test_an_async_stream(server):
    async def use(completions):
        stream = await completions.create(**STREAM)
        assert type(stream) is openai.AsyncStream
        assert len([chunk async for chunk in stream]) == 4

    run_async(server, use)

    assert ended(" ok", "completed")


def test_an_async_raw_stream(server):
    async def use(completions):
        async with completions.with_streaming_response.create(**STREAM) as response:
            assert len([chunk async for chunk in await response.parse()]) == 4

    run_async(server, use)

    assert ended(" ok", "completed")


@pytest.mark.parametrize("closes", [True, False])
def test_an_abandoned_async_stream(server, closes):
    kept = []

    async def use(completions):
        stream = await completions.create(**STREAM)
        await anext(stream)
        if closes:
            await stream.close()
            assert stream.response.is_closed
            kept.append(stream)

    run_async(server, use)
    gc.collect()

    assert ended(" o", "abandoned")


@pytest.mark.parametrize("while_reading", [True, False])
def test_a_cancelled_stream(server, while_reading):
    gate = threading.Event()
    server.reply(chat_stream("a", gate, "b"))

    async def read(completions, has_read):
        async with await completions.create(**STREAM) as stream:
            async for _ in stream:
                has_read.set()
                if not while_reading:
                    await asyncio.sleep(30)

    async def use(completions):
        task = asyncio.create_task(read(completions, has_read := asyncio.Event()))
        await has_read.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    run_async(server, use)
    gate.set()

    assert ended("a", "cancelled", "error")


def test_a_call_that_is_cancelled_before_its_reply(server):
    async def use(completions):
        task = asyncio.create_task(completions.create(**ASK))
        while not server.requests:
            await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    gate = threading.Event()
    server.otherwise = lambda _: gate.wait(30)
    run_async(server, use)
    gate.set()

    assert generation().attributes["error.type"].endswith("CancelledError")
