"""What Jaeger's GenAI tab shows of a conversation that does not fit in an attribute."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sgl_otel
from sgl_otel.journal.shortening import bounded_json


def shown(directory, prompt):
    with sgl_otel.region("R"), sgl_otel.generation(prompt=prompt):
        pass
    (call,) = sgl_otel.search("R", directory)[0].generations
    text = call.attributes["gen_ai.input.messages"]
    assert (call.prompt, call.attributes["sgl.messages.cut"]) == (prompt, True)
    assert 57_000 < len(text.encode()) <= 60_000
    return [[part.get("content") for part in each["parts"]] for each in json.loads(text)]


@pytest.mark.parametrize("filler", ["filler ", "高", '\0"'])
def test_a_long_prompt_keeps_its_start_and_its_closing_question(tracing, filler):
    prompt = f"HEAD {filler * 40_000} THE QUESTION?"
    ((text,),) = shown(tracing, prompt)
    head, count, tail = re.split(r"\n\[… ([\d,]+) characters omitted …\]\n", text)
    assert (head[:4], tail[-13:]) == ("HEAD", "THE QUESTION?")
    assert len(head) + int(count.replace(",", "")) + len(tail) == len(prompt)


def test_a_long_chat_keeps_its_head_and_last_turns_whole_and_counts_the_rest(tracing):
    turns = [f"turn {number} " + "x" * 640 for number in range(100)]
    roles = ["system", *["user", "assistant"] * 50]
    prompt = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    system, question, gap, *last = (text for (text,) in shown(tracing, prompt))
    assert [system, question] == turns[:2]
    assert last[1:] == turns[1 - len(last) :]
    assert gap == f"[… {98 - len(last)} messages omitted …]"


def test_one_huge_tool_result_costs_no_other_turn(tracing):
    texts = ["Read the file.", "y" * 500_000, "What does it say?"]
    first, _, last = shown(tracing, [{"role": "user", "content": text} for text in texts])
    assert first + last == texts[::2]


def test_anthropic_blocks_take_the_conventions_shapes(tracing):
    blocks = [
        {"type": "thinking", "thinking": "Hm"},
        {"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1}},
        {"type": "tool_result", "tool_use_id": "1", "content": "2"},
    ]
    with sgl_otel.region("R"), sgl_otel.generation(prompt=[{"role": "user", "content": blocks}]):
        pass
    (call,) = sgl_otel.search("R", tracing)[0].generations
    assert json.loads(call.attributes["gen_ai.input.messages"])[0]["parts"] == [
        {"type": "reasoning", "content": "Hm"},
        {"type": "tool_call", "id": "1", "name": "f", "arguments": {"x": 1}},
        {"type": "tool_call_response", "id": "1", "response": "2"},
    ]


def message(unit, length, parts):
    text = {"type": "text", "content": unit * (length // parts)}
    return {"role": "user", "parts": [text] * parts}


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.lists(
        st.builds(
            message,
            st.sampled_from(["x", "高", "\0", "\ud800"]),
            st.sampled_from([0, 300, 9_000, 70_000]),
            st.sampled_from([1, 4, 500]),
        ),
        min_size=1,
        max_size=12,
    )
)
def test_any_conversation_gives_valid_json_within_the_limit(messages):
    text, is_cut = bounded_json(messages)
    assert len(text.encode()) <= 60_000
    assert (json.loads(text) != messages) == is_cut
