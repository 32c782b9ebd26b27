"""A FastAPI agent that calls tools and streams its answer. Each question is one trace.

    pip install fastapi uvicorn openai
    OPENAI_BASE_URL=http://127.0.0.1:30000/v1 OPENAI_API_KEY=unused python examples/agent.py
    curl -N '127.0.0.1:8000/ask?question=Is+my+order+A17+on+its+way'
    sgl-otel show last

Any OpenAI-compatible server with tool calling will do. MODEL names its model.
"""

import json
import os

import openai
import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

import sgl_otel

MODEL = os.environ.get("MODEL", "default")
MAX_TURNS = 4
ORDERS = {"A17": "shipped on Monday", "B02": "being packed"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "order_status",
            "description": "Look up where an order is.",
            "parameters": {
                "type": "object",
                "properties": {"order_id": {"type": "string"}},
                "required": ["order_id"],
            },
        },
    }
]

sgl_otel.configure(service_name="agent")
app = FastAPI()
client = openai.AsyncOpenAI()


@sgl_otel.traced(kind="tool")
def order_status(order_id: str) -> str:
    """Look up where an order is."""
    return ORDERS.get(order_id, "no such order")


def run_tool(call) -> dict:
    """A mistake of the model's goes back to it as the tool's result."""
    try:
        tool = {"order_status": order_status}[call.function.name]
        result = tool(**json.loads(call.function.arguments))
    except (KeyError, TypeError, ValueError) as error:
        result = f"The call failed: {error!r}"
    return {"role": "tool", "tool_call_id": call.id, "content": result}


async def answer(question: str):
    messages = [
        {"role": "system", "content": "You help a shop's customers. Answer in one sentence."},
        {"role": "user", "content": question},
    ]
    for _ in range(MAX_TURNS):
        async with client.chat.completions.stream(
            model=MODEL, messages=messages, tools=TOOLS, temperature=0, max_tokens=64
        ) as stream:
            async for event in stream:
                if event.type == "content.delta":
                    yield event.delta
            reply = stream.current_completion_snapshot.choices[0].message
        if not reply.tool_calls:
            return
        messages.append(
            reply.model_dump(include={"role", "content", "tool_calls"}, exclude_none=True)
        )
        messages.extend(map(run_tool, reply.tool_calls))
    yield "I could not find the answer."


@app.get("/ask")
@sgl_otel.traced("ASK")  # The region lasts until the response's body has been sent.
async def ask(question: str):
    return StreamingResponse(answer(question), media_type="text/plain")


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=8000)
