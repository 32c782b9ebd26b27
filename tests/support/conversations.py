"""Chats recorded with `generation()`, for the tests of the commands that read them."""

import random

import sgl_otel

_WORDS = "river capital answer question ticket briefly explain which refund train the of a".split()  # noqa: SIM905


def prose(words, seed=0):
    draw = random.Random(seed)
    sentences = (" ".join(draw.choices(_WORDS, k=10)) for _ in range(words // 10))
    return " ".join(f"{each} {draw.randbytes(3).hex()}." for each in sentences)


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def tool(name, description="Does a thing."):
    parameters = {"type": "object", "properties": {"stock_code": {"type": "string"}}}
    return {"type": "function", "name": name, "description": description, "parameters": parameters}


def call(prompt, reply="ok", *, tools=None, usage=(), finish="stop", attributes=None, model="m"):
    """`usage` is the input, output and cached tokens. Returns the span's id."""
    attributes = {"gen_ai.tool.definitions": tools, **(attributes or {})}
    with sgl_otel.generation(prompt=prompt, model=model, attributes=attributes) as generation:
        generation.completion(reply, finish)
        generation.usage(*usage)
    return generation.span.span_id


def chat(turns, name="R", rewrite=lambda history, turn: history):
    """`rewrite` gives what is sent of the history. Returns the trace's id."""
    history = [system("Be accurate.")]
    with sgl_otel.region(name) as region:
        for turn in range(turns):
            history.append(user(f"question-{turn}. {prose(20, turn)}"))
            call(rewrite(list(history), turn), f"answer-{turn}.")
            history.append(assistant(f"answer-{turn}."))
    return region.trace_id
