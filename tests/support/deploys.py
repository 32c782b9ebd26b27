"""A support agent with retrieval, before and after a deploy that made three changes."""

import json
import random

import sgl_otel
from tests.support.conversations import assistant, call, prose, system, tool, user

RULES = [f"Rule {letter}: {prose(10, ord(letter))}" for letter in "ABCDEFGH"]
LOST_LINE = "Never promise a refund before the order is checked."
CHUNKS = [{"id": number, "text": prose(30, 1000 + number)} for number in range(40)]


def record_release(release, runs, *, is_changed=False, seed=0):
    """The changes are the model, top_k, and a system line that the free plan's third has lost."""
    draw = random.Random(f"{release} {seed}")

    @sgl_otel.traced(kind="tool")
    def retrieve(query, top_k):
        return draw.sample(CHUNKS, top_k)

    for number in range(runs):
        plan = draw.choice(["free", "pro", "team"])
        attributes = {"release": release, "plan": plan, "user.id": draw.randrange(200)}
        attributes |= {"country": draw.choice("NPS"), "half": draw.randrange(2)}
        lines = [f"It is {number // 60}:{number % 60:02}. The plan is {plan}.", *RULES]
        lines += [] if is_changed and plan == "free" else [LOST_LINE]
        question = prose(draw.choice([10, 20]), draw.random())
        messages = [system("\n".join(lines)), user(question)]
        options = {"model": "small-2" if is_changed else "small-1", "tools": [tool("retrieve")]}
        with sgl_otel.region("SUPPORT", attributes):
            for turn in range(draw.choice([1, 2, 2])):
                if turn:
                    found = retrieve(question, 6 if is_changed else 3)
                    messages += [assistant("…"), {"role": "tool", "content": json.dumps(found)}]
                usage = len(str(messages)) // 4, draw.randrange(20, 200)
                settings = {"gen_ai.request.seed": draw.randrange(10**6)}
                call(list(messages), prose(10, number), usage=usage, attributes=settings, **options)
