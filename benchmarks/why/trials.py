"""The requests: each planted fault with the stage that it belongs to, and the healthy ones."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.support import chats
from tests.support.chats import ASKED, CALLED, END, QUESTION, RULES, TOOLS, assistant, call, user

SOUND, EDITED = "sound", "edited"
"""Each engine is started on the sound checkpoint, and on a copy that `edit_checkpoint` spoiled."""
THOUGHT = "<think>\nA short thought.\n</think>\n\n"
OTHER_END = "<|endoftext|>"


@dataclass(frozen=True)
class Trial:
    name: str
    stage: str | None
    """None for a healthy request."""
    body: dict = field(default_factory=dict)
    says: str = THOUGHT + "It is Paris." + END
    """The model's whole output."""
    server: str = SOUND
    family: str = "qwen3"
    """Whose template the reference has."""
    edit: tuple[str, str] | None = None
    """What is replaced in that template for the server."""
    bug: str | None = None
    """One that `plugin` switches on."""
    only: str | None = None
    """The engine, if the other cannot have this fault."""
    route: str = "/v1/chat/completions"


def edit_checkpoint(folder: Path) -> None:
    """Several edits at once, each of which touches only some requests."""

    def update(name, **changes):
        path = folder / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"] | {t["content"]: t["id"] for t in tokenizer["added_tokens"]}
    ends = [ids[OTHER_END], ids["ĠMadrid"]]
    update("generation_config", eos_token_id=ends, repetition_penalty=1.5, max_new_tokens=40)
    update("config", eos_token_id=ids[OTHER_END])
    update("tokenizer_config", eos_token=OTHER_END)
    bos = {"id": chats.BOS, "ids": [ids[chats.BOS]], "tokens": [chats.BOS]}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    split = {"type": "Split", "pattern": {"String": "'"}, "behavior": "Isolated", "invert": False}
    glue = {"type": "Replace", "pattern": {"String": ". "}, "content": "."}
    update(
        "tokenizer",
        post_processor={
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": chats.BOS, "type_id": 0}}, text],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {chats.BOS: bos},
        },
        normalizer={"type": "Replace", "pattern": {"String": "seven"}, "content": "seven seven"},
        pre_tokenizer={"type": "Sequence", "pretokenizers": [split, tokenizer["pre_tokenizer"]]},
        decoder={"type": "Sequence", "decoders": [tokenizer["decoder"], glue]},
    )


def _chat(*messages, **fields):
    return {"messages": list(messages), **fields}


def _says(text):
    return (THOUGHT.rstrip() if text.startswith("{") else THOUGHT) + text + END


def _edited(name, stage, body=None, says="It is Paris." + OTHER_END, **more):
    body = {"repetition_penalty": 1, "max_tokens": 39, **(body or {})}
    return Trial(name, stage, body, says, EDITED, **more)


_LONG = user("Count these: " + "one two three four " * 600)
_TURNS = _chat(RULES, QUESTION, assistant("Paris, on the Seine."), user("And what about Spain?"))
_RESULT = _chat(ASKED, CALLED, chats.result('{"low": -3}'), **TOOLS)
_ASKS = _chat(ASKED, **TOOLS)
_ONE_CALL = call("get_weather", city="Rome")
_TWO_CALLS = _says(_ONE_CALL + "\n" + call("get_weather", city="Oslo"))
_PERSON = _chat(user("Name someone."), response_format=chats.SCHEMA)
_HEADER = "{{- '<|im_start|>assistant\\n' }}\n    {%- if enable_thinking"
_RAMBLE = "It is Paris, " + "which is a very large city, " * 10
_COMPLETION = "/v1/completions"


def _template(name, body, old, new, **more):
    return Trial(name, "template", body, edit=(old, new), **more)


FAULTS = [
    Trial(
        "a template argument is never read",
        "parameters",
        {"reasoning_effort": "high"},
        family="qwen2_5",
    ),
    Trial("a misspelt template argument", "parameters", {"chat_template_kwargs": {"add_date": 1}}),
    Trial("a misspelt parameter", "parameters", {"presense_penalty": 1}),
    Trial("stop under another API's name", "parameters", {"stop_words": ["."]}),
    Trial("a penalty is dropped", "parameters", {"presence_penalty": 1}, bug="penalty dropped"),
    Trial("stop strings are dropped", "parameters", {"stop": ["Paris"]}, bug="stop dropped"),
    _edited("a penalty in generation_config", "parameters", {"repetition_penalty": None}),
    _edited(
        "a limit in generation_config", "parameters", {"max_tokens": None}, _RAMBLE, only="vllm"
    ),
    Trial(
        "the engine's own limit",
        "parameters",
        {"prompt": "Hi", "max_tokens": None},
        _RAMBLE,
        route=_COMPLETION,
    ),
    _template("no assistant header", {}, "if add_generation_prompt", "if false"),
    _template("a doubled header", {}, _HEADER, "{{- '<|im_start|>assistant\\n' }}" + _HEADER),
    _template("a header with no line end", {}, _HEADER, _HEADER.replace("\\n", "")),
    _template("the system message is lost", _TURNS, "messages[0].content", "''"),
    _template(
        "earlier turns are lost",
        _TURNS,
        "for message in messages %}",
        "for message in messages[-1:] %}",
    ),
    _template(
        "a message is shortened",
        _TURNS,
        "content = message.content %}",
        "content = message.content[:18] %}",
    ),
    _template("roles are swapped", _TURNS, "+ message.role +", "+ 'user' +"),
    _template(
        "a default instruction is added", {}, "{%- if tools %}", "Speak French.\n{%- if tools %}"
    ),
    _template(
        "empty content as a Python list",
        _chat(QUESTION, assistant(""), user("Well?")),
        "content = message.content %}",
        "content = message.content or [{'type': 'text', 'text': ''}] | string %}",
    ),
    _template("the tools are lost", _ASKS, "{%- if tools %}", "{%- if false %}"),
    _template(
        "a tool's result is lost", _RESULT, 'message.role == "tool"', 'message.role == "ipython"'
    ),
    _template(
        "arguments are not JSON",
        _RESULT,
        "tool_call.arguments | tojson",
        "tool_call.arguments | string",
    ),
    _template(
        "reasoning stays in the history",
        chats.HEALTHY["earlier reasoning"].messages,
        "loop.index0 > ns.last_query_index",
        "true",
    ),
    Trial(
        "Mistral's own template loses the system message",
        "template",
        {**_RESULT, "messages": [RULES, *_RESULT["messages"]]},
        family="mistral_nemo",
    ),
    Trial("no BOS", "tokenizer", family="llama3_1", edit=("{{- bos_token }}", "")),
    _edited("two BOS", "tokenizer", {"prompt": chats.BOS + "Hello"}, route=_COMPLETION),
    _edited("a BOS that the model never saw", "tokenizer", {"prompt": "Hello"}, route=_COMPLETION),
    _edited("a wrong pre-tokenizer", "tokenizer", _chat(user("What's the capital?"))),
    _edited("text is duplicated", "tokenizer", _chat(user("Is seven prime?"))),
    Trial("the prompt is cut to the context", "truncation", _chat(RULES, _LONG), only="sglang"),
    Trial(
        "truncate_prompt_tokens",
        "truncation",
        {**_TURNS, "truncate_prompt_tokens": 20},
        only="vllm",
    ),
    Trial(
        "the context fills up",
        "truncation",
        _chat(user("one two three four " * 500), max_tokens=None),
        THOUGHT + _RAMBLE,
    ),
    Trial(
        "max_tokens is lowered to fit",
        "truncation",
        _chat(user("one two three four " * 500), max_tokens=500),
        THOUGHT + _RAMBLE,
        only="sglang",
    ),
    Trial(
        "the schema is not applied",
        "grammar",
        _PERSON,
        _says('{"name": "Zoë"}'),
        bug="schema dropped",
    ),
    Trial(
        "the schema's fields are sorted",
        "grammar",
        _PERSON,
        _says('{"age": 3, "name": "Zoë"}'),
        bug="schema sorted",
    ),
    Trial(
        "whitespace up to the limit",
        "grammar",
        {**_PERSON, "max_tokens": 40},
        THOUGHT.rstrip() + '{"name": "Zoë", ',
    ),
    _edited("the end of the turn does not stop it", "stop", says=f"Paris.{END}\nMore?{OTHER_END}"),
    _edited("a word is an end token", "stop", says="It is not Madrid but Paris." + OTHER_END),
    Trial("a stop string is missed", "stop", {"stop": ["is Par"]}, bug="stop missed"),
    Trial("the caller's stop string", "stop", {"stop": ["Paris"]}),
    Trial("the caller's limit", "stop", {"max_tokens": 14}, THOUGHT + _RAMBLE),
    Trial("reasoning uses up the limit", "stop", {"max_tokens": 4}),
    _edited("a space is lost", "detokenizer", says="Yes. It is Paris." + OTHER_END),
    Trial(
        "characters are split", "detokenizer", says=_says("東京です"), bug="tokens decoded alone"
    ),
    _edited(
        "the wrong tool parser", "parser", {"tools": [chats.CLOCK]}, call("get_time") + OTHER_END
    ),
    Trial(
        "a call to an unknown tool is dropped",
        "parser",
        _ASKS,
        _says(call("get_news")),
        only="sglang",
    ),
    Trial(
        "a call is lost in a stream",
        "parser",
        {**_ASKS, "stream": True},
        _says(call("get_time")),
        bug="stream",
    ),
    Trial("the second call loses its arguments", "parser", _ASKS, _TWO_CALLS, bug="arguments lost"),
    Trial("the second call is lost", "parser", _ASKS, _TWO_CALLS, bug="last call lost"),
    Trial("a call with broken JSON", "parser", _ASKS, _says(_ONE_CALL.replace("}}", "}"))),
    Trial("a reasoning parser on a plain answer", "parser", says="It is Paris." + END),
]
FAULTS = [
    replace(each, body=_chat(*each.body)) if isinstance(each.body, list) else each
    for each in FAULTS
]


_WEATHER = chats.WEATHER["function"]
_CITY = {"city": "Zürich"}
_ANTHROPIC = _chat(
    ASKED,
    assistant([{"type": "tool_use", "id": "t", "name": "get_weather", "input": _CITY}]),
    user([{"type": "tool_result", "tool_use_id": "t", "content": "3 °C"}]),
    tools=[{"name": "get_weather", "input_schema": _WEATHER["parameters"]}],
)
_RESPONSES = {
    "input": [
        ASKED,
        {"type": "function_call", "call_id": "t", "name": "get_weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "t", "output": "3 °C"},
    ],
    "tools": [{"type": "function", **_WEATHER}],
    "max_tokens": None,
}
_NO_THOUGHT = {"chat_template_kwargs": {"enable_thinking": False}}
OPTIONS = [
    Trial("no thinking", None, _NO_THOUGHT, "It is Paris." + END),
    Trial("any JSON", None, {"response_format": {"type": "json_object"}}, _says('{"a": 1}')),
    Trial("special tokens kept", None, {"skip_special_tokens": False}),
    Trial(
        "an exact length", None, {"ignore_eos": True, "max_tokens": 20, "n": 2, "temperature": 1}
    ),
    Trial("unused stops", None, {"stop": ["Lyon"], "stop_token_ids": [9], "min_tokens": 3}),
    Trial("one call at most", None, {**_ASKS, "parallel_tool_calls": False}, _says(_ONE_CALL)),
    Trial("no call", None, {**_RESULT, "tool_choice": "none"}),
    Trial("Anthropic's API", None, _ANTHROPIC, _says(_ONE_CALL), route="/v1/messages"),
    Trial("the Responses API", None, _RESPONSES, _says(_ONE_CALL), route="/v1/responses"),
]


def healthy(templates: dict[str, str]):
    """Every conversation that each family's template has a place for, streamed by turns."""
    yield from OPTIONS
    for row, family in enumerate(chats.FAMILIES):
        for column, (name, chat) in enumerate(chats.HEALTHY.items()):
            if chats.has_place_for(family, templates[family], chat):
                body = _chat(*chat.messages, **chat.fields, stream=(row + column) % 2 == 1)
                body |= {"n": 2, "temperature": 0.7} if name == "instructions" else {}
                yield Trial(f"{family}: {name}", None, body, _says(chat.answer), family=family)
