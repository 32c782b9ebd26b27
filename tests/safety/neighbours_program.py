"""Starts the libraries that its arguments name, in that order, and then works inside a region.

It runs in the `neighbours` environment, and writes what it got and what they saw to result.json.
"""

import json
import sys
from contextlib import ExitStack

URL, *STEPS = sys.argv[1:]
around = ExitStack()
seen = []
"""The names of the neighbour's own spans, which go nowhere else."""


def ours():
    import sgl_otel

    sgl_otel.configure()


def sentry():
    import sentry_sdk

    def keep(span, hint):
        seen.append(str(span["name"]))
        return span

    sentry_sdk.init(traces_sample_rate=1.0, before_send_span=keep)  # With no DSN it sends nothing.
    around.enter_context(sentry_sdk.start_span(name="app"))


def ddtrace():
    import asyncio  # noqa: F401 (or ddtrace unloads it, which breaks anyio with or without us)

    import ddtrace.auto  # noqa: F401
    from ddtrace.trace import TraceFilter, tracer

    class Keep(TraceFilter):
        def process_trace(self, trace):
            seen.extend(span.name for span in trace)

    tracer.configure(trace_processors=[Keep()])


def gevent():
    from gevent import monkey

    monkey.patch_all()
    from urllib3.util.ssl_ import create_urllib3_context

    create_urllib3_context()  # It recurses without end if urllib3 still has the old SSLContext.


def opentelemetry():
    from importlib.metadata import entry_points

    from opentelemetry import trace
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

    class Keep(SpanProcessor):
        def on_end(self, span):
            seen.append(span.name)

    provider = TracerProvider()
    provider.add_span_processor(Keep())
    trace.set_tracer_provider(provider)
    for entry in entry_points(group="opentelemetry_instrumentor"):
        if entry.name != "sgl_otel":
            entry.load()().instrument()


def work():
    import asyncio
    import threading
    from concurrent.futures import ThreadPoolExecutor

    import aiohttp
    import httpx
    import openai
    import requests

    import sgl_otel

    url, answers = f"{URL}/v1/chat/completions", {}

    def body(name):
        return {"model": "m", "messages": [{"role": "user", "content": name}]}

    def ask(name, post=requests.post):
        answers[name] = post(url, json=body(name)).json()["choices"][0]["message"]["content"]

    class Worker(threading.Thread):
        def run(self):
            ask("subclass")

    async def ask_async():
        async with httpx.AsyncClient() as client:
            reply = await client.post(url, json=body("httpx async"))
            answers["httpx async"] = reply.json()["choices"][0]["message"]["content"]
        async with aiohttp.ClientSession() as s, s.post(url, json=body("aiohttp")) as reply:
            answers["aiohttp"] = (await reply.json())["choices"][0]["message"]["content"]
        await asyncio.to_thread(ask, "to_thread")

    client = openai.OpenAI(base_url=f"{URL}/v1", api_key="unused")
    with ThreadPoolExecutor(1) as pool:
        with sgl_otel.region("R"):
            ask("requests")
            ask("httpx", httpx.post)
            reply = client.chat.completions.create(**body("openai"))
            answers["openai"] = reply.choices[0].message.content
            with client.chat.completions.create(**body("stream"), stream=True) as chunks:
                pieces = [each.choices[0].delta.content or "" for each in chunks if each.choices]
            answers["stream"] = "".join(pieces)
            threads = [threading.Thread(target=ask, args=["thread"]), Worker()]
            for thread in (*threads, threading.Timer(0, ask, ["timer"])):
                thread.start()
                thread.join()
            pool.submit(ask, name="pool").result()
            asyncio.run(ask_async())
        pool.submit(ask, "outside").result()
    dropped = sgl_otel.flush(30).dropped
    sgl_otel.shutdown()
    ask("afterwards")
    return {"answers": answers, "dropped": dropped}


for step in STEPS:
    globals()[step]()
with around:
    result = work()
with open("result.json", "w") as file:
    json.dump({**result, "seen": seen}, file)
