"""litellm and LangGraph against a real model. test_real_clients.py runs this in their own env."""

import asyncio
import operator
from typing import Annotated, TypedDict

import litellm
import pytest
from langchain_openai import ChatOpenAI
from langgraph.graph import START, StateGraph

import sgl_otel
from tests.support.recorded import generation, has, region

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def on_and_off(run, directory):
    untraced = run()
    sgl_otel.configure(directory=directory)
    with sgl_otel.region("R"):
        assert run() == untraced
    return untraced


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("route", ["openai", "hosted_vllm", "anthropic"])
def test_each_route_of_litellm(llama, tmp_path, route, is_async, stream):
    base = llama.removesuffix("/v1") if route == "anthropic" else llama
    ask = {"model": f"{route}/m", "api_base": base, "api_key": "unused", "messages": QUESTION}
    ask |= {"temperature": 0, "max_tokens": 6, "stream": stream}

    def text_of(replies):
        choices = [reply.choices[0] for reply in replies]
        return "".join((c.delta if stream else c.message).content or "" for c in choices)

    async def ask_async():
        reply = await litellm.acompletion(**ask)
        return [chunk async for chunk in reply] if stream else [reply]

    def run():
        if is_async:
            return text_of(asyncio.run(ask_async()))
        reply = litellm.completion(**ask)
        return text_of(reply if stream else [reply])

    text = on_and_off(run, tmp_path)

    found = generation()
    assert (found.status, found.completion) == ("ok", text)
    assert text
    assert found.request["max_tokens"] == 6
    assert "capital of France" in str(found.prompt)
    outcome = "completed" if stream else None
    assert has(found, {"gen_ai.usage.output_tokens": 6, "sgl.stream.outcome": outcome})


class State(TypedDict):
    answers: Annotated[list, operator.add]


@pytest.mark.parametrize("mode", ["invoke", "ainvoke", "stream"])
def test_a_langgraph_with_parallel_nodes(llama, tmp_path, mode):
    model = ChatOpenAI(model="m", base_url=llama, api_key="unused", temperature=0, max_tokens=4)
    builder = StateGraph(State)
    for country in ("France", "Italy"):
        question = f"What is the capital of {country}?"
        builder.add_node(country, lambda _, q=question: {"answers": [model.invoke(q).content]})
        builder.add_edge(START, country)
    graph, start = builder.compile(), {"answers": []}

    def run():
        if mode == "stream":  # Asking for messages makes the nodes stream their calls.
            *_, (_, state) = graph.stream(start, stream_mode=["messages", "values"])
        else:
            state = graph.invoke(start) if mode == "invoke" else asyncio.run(graph.ainvoke(start))
        return sorted(state["answers"])

    answers = on_and_off(run, tmp_path)

    assert sorted(found.completion for found in region().generations) == answers
    assert len(answers) == 2
