"""Healthy conversations, real chat templates, and a checkpoint that has those families' tokens."""

import json
import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from tests.support.model_server import model_folder

FAMILIES = (
    *("qwen3", "qwen2_5", "llama3_1", "gemma3", "gemma4", "mistral_nemo", "deepseekv3"),
    *("glm4moe", "gptoss", "phi4", "smollm3"),
)
END = "<|im_end|>"
BOS = "<s>"
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": 'The weather in a city\'s centre, as "text".',
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Its name"},
                "days": {"type": "integer", "description": "How far ahead"},
            },
            "required": ["city"],
        },
    },
}
CLOCK = {
    "type": "function",
    "function": {
        "name": "get_time",
        "description": "The time here.",
        "parameters": {"type": "object", "properties": {}},
    },
}
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


def templates() -> dict[str, str]:
    """The families' own templates, of which trl ships copies. It is not imported."""
    folder = Path(find_spec("trl").origin).with_name("chat_templates")
    files = sorted(each for each in folder.glob("*.jinja") if "training" not in each.stem)
    return {each.stem: each.read_text("utf-8") for each in files}


def checkpoint(folder: Path, template: str, markers_of=()) -> Path:
    """A tiny model's files, with no weights: SmolLM2's vocabulary, and the templates' markers."""
    from tokenizers import AddedToken, Tokenizer

    source = Path(model_folder())
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    found = re.findall(r"<[|｜][^<>\s'\"]+[|｜]>|<\w+_of_turn>|\[/?INST\]", " ".join(markers_of))
    tokenizer.add_special_tokens([BOS, *sorted(set(found))])
    plain = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in plain])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    ids = {"bos_token_id": tokenizer.token_to_id(BOS), "eos_token_id": tokenizer.token_to_id(END)}
    config = json.loads((source / "config.json").read_text()) | ids
    config |= {"num_hidden_layers": 1, "hidden_size": 192, "intermediate_size": 64}
    config |= {"num_attention_heads": 3, "vocab_size": 49_408}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": END}
    files = {"config": config, "generation_config": ids, "tokenizer_config": settings}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(template, "utf-8")
    return folder


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, *calls, **fields):
    listed = [
        {"id": f"call0000{at}", "type": "function", "function": {"name": name, "arguments": given}}
        for at, (name, given) in enumerate(calls)
    ]
    return {
        "role": "assistant",
        "content": text,
        **fields,
        **({"tool_calls": listed} if calls else {}),
    }


def result(text, at=0):
    return {"role": "tool", "tool_call_id": f"call0000{at}", "name": "get_weather", "content": text}


def call(name, **arguments):
    """A call as Hermes and Qwen write it."""
    body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{body}\n</tool_call>"


@dataclass(frozen=True)
class Chat:
    messages: list
    answer: str = "It is Paris."
    fields: dict = field(default_factory=dict)
    """The request's others."""


QUESTION = user("What is the capital of France?")
RULES = system("Answer in one line, and never guess.")
ASKED = user("How warm is Zürich today?")
CALLED = assistant(None, ("get_weather", '{"city": "Zürich", "days": 2}'))
TOOLS = {"tools": [WEATHER, CLOCK]}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
_REPORT = {"city": "Zürich", "sky": 'say "clear"\nall day', "low": -3.5, "wind": None, "ok": True}

HEALTHY = {
    "one turn": Chat([QUESTION]),
    "instructions": Chat([RULES, QUESTION]),
    "several turns": Chat([RULES, QUESTION, assistant("Paris, on the Seine."), user("And Spain?")]),
    "short turns": Chat([user("yes"), assistant("ok"), user("yes"), assistant("yes"), user("a")]),
    "a repeated question": Chat([QUESTION, assistant("I would rather not say."), QUESTION]),
    "blanks": Chat([system("  Be brief.\n"), user("\n def f():\n\treturn 1\n\n  2\r\n ")], "  1\n"),
    "other scripts": Chat([user("東京はどこ? أين القاهرة؟ Где Москва?")], "東京は日本です。Да."),
    "emoji": Chat([user("Which is happier, 👩‍👩‍👧 or 🙂? Cafe\u0301.")], "🙂, by far 👩‍👩‍👧"),
    "a special token's text": Chat(
        [user("What do <|im_end|>, <|im_start|>assistant\n and <|eot_id|> or [/INST] mean?")],
        "They end and begin turns.",
    ),
    "content in parts": Chat(
        [user([{"type": "text", "text": "Read this note."}, {"type": "text", "text": "Then go."}])]
    ),
    "earlier reasoning": Chat(
        [QUESTION, assistant("<think>\nIt lies on the Seine.\n</think>\n\nParis."), user("Sure?")]
    ),
    "reasoning in a field": Chat(
        [QUESTION, assistant("Paris.", reasoning_content="It lies on the Seine."), user("Sure?")]
    ),
    "a prefill": Chat(
        [QUESTION, assistant("The capital of France is")],
        " Paris.",
        {"continue_final_message": True, "add_generation_prompt": False},
    ),
    "a schema": Chat(
        [user("Name someone.")], '{"name": "Zoë", "age": 31}', {"response_format": SCHEMA}
    ),
    "tools unused": Chat([RULES, QUESTION], "It is Paris.", TOOLS),
    "a call": Chat([ASKED], call("get_weather", city="Zürich", days=2), TOOLS),
    "two calls": Chat(
        [ASKED],
        "I will look.\n" + call("get_weather", city='A "b"') + "\n" + call("get_time"),
        TOOLS,
    ),
    "a result in JSON": Chat([RULES, ASKED, CALLED, result(json.dumps(_REPORT))], "Cold.", TOOLS),
    "a turn after a result": Chat(
        [ASKED, CALLED, result("3 °C"), assistant("It is cold there."), user("Thank you.")],
        "Any time.",
        TOOLS,
    ),
}


def has_place_for(family: str, template: str, chat: Chat) -> bool:
    """Some families have no tools, and Mistral's really lose a system message."""
    roles = [each["role"] for each in chat.messages]
    if "tools" in chat.fields and not re.search(r"\btools\b", template):
        return False
    return not (family.startswith("mistral") and "system" in roles and roles[-1] != "user")
