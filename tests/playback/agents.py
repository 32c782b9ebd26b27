"""A user's tests of three agents, each with a tool and streams. test_agents.py runs them."""

import asyncio
import json
import os
from pathlib import Path

import pytest

URL = os.environ["AGENT_URL"]
SYSTEM = f"You are a shop's clerk.\n{os.environ['AGENT_RULE']}\nUse the tool for prices."
QUESTION = {"role": "user", "content": "What does tea cost?"}
SCHEMA = {"type": "object", "properties": {"item": {"enum": ["tea"]}}, "required": ["item"]}
TOOL = {"name": "price", "description": "The price of an item."}
FUNCTION = {"type": "function", "function": {**TOOL, "parameters": SCHEMA}}
LIMITS = {"model": "m", "max_tokens": 40, "temperature": 0}

EXAMPLES = ("milk", "rice")
"""So small a model calls a tool only once it has been shown how."""

pytestmark = pytest.mark.playback


def price(item: str) -> str:
    """The price of an item."""
    return f"{item} costs 3 euros"


def shown_to_openai():
    yield {"role": "system", "content": SYSTEM}
    for item in EXAMPLES:
        call = {"name": "price", "arguments": json.dumps({"item": item})}
        calls = [{"id": item, "type": "function", "function": call}]
        yield {"role": "user", "content": f"What does {item} cost?"}
        yield {"role": "assistant", "content": "", "tool_calls": calls}
        yield {"role": "tool", "tool_call_id": item, "content": price(item)}
    yield QUESTION


def shown_to_anthropic():
    for item in EXAMPLES:
        call = {"type": "tool_use", "id": item, "name": "price", "input": {"item": item}}
        result = {"type": "tool_result", "tool_use_id": item, "content": price(item)}
        yield {"role": "user", "content": f"What does {item} cost?"}
        yield {"role": "assistant", "content": [call]}
        yield {"role": "user", "content": [result]}
    yield QUESTION


def report(name, *results):
    Path(f"{name}.json").write_text(json.dumps(results))


def test_openai():
    import openai

    stream = openai.OpenAI(base_url=f"{URL}/v1").chat.completions.stream
    messages = list(shown_to_openai())
    with stream(**LIMITS, messages=messages, tools=[FUNCTION], tool_choice="required") as events:
        messages.append(events.until_done().current_completion_snapshot.choices[0].message)
    call = messages[-1].tool_calls[0]
    result = price(**json.loads(call.function.arguments))
    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    with stream(**LIMITS, messages=messages) as events:
        answer = "".join(event.delta for event in events if event.type == "content.delta")
    report("openai", call.id, result, answer)


def test_anthropic():
    import anthropic

    async def agent():
        stream = anthropic.AsyncAnthropic(base_url=URL).messages.stream
        ask = {"model": "m", "max_tokens": 40, "system": SYSTEM, "extra_body": {"temperature": 0}}
        tools = {"tools": [{**TOOL, "input_schema": SCHEMA}], "tool_choice": {"type": "any"}}
        async with stream(**ask, **tools, messages=shown_to_anthropic()) as events:
            content = (await events.get_final_message()).content
        call = next(block for block in content if block.type == "tool_use")
        result = {"type": "tool_result", "tool_use_id": call.id, "content": price(**call.input)}
        turn = [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
        async with stream(**ask, messages=[*shown_to_anthropic(), *turn]) as events:
            answer = "".join([text async for text in events.text_stream])
        report("anthropic", call.id, result["content"], answer)

    asyncio.run(agent())


def test_langgraph():
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode

    model = ChatOpenAI(base_url=f"{URL}/v1", streaming=True, **LIMITS)
    choose = model.bind_tools([FUNCTION], tool_choice="required")
    steps = [
        ("choose", lambda state: {"messages": [choose.invoke(state["messages"])]}),
        ("tools", ToolNode([price])),
        ("answer", lambda state: {"messages": [model.invoke(state["messages"])]}),
    ]
    graph = StateGraph(MessagesState).add_sequence(steps).add_edge(START, "choose").compile()
    *_, call, result, answer = graph.invoke({"messages": list(shown_to_openai())})["messages"]
    report("langgraph", call.tool_calls[0]["id"], result.content, answer.content)
