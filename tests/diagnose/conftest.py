"""A server's stages in this process: a real template and tokenizer, and a scripted output."""

import copy
import json
import re
import shutil
from functools import cache
from pathlib import Path

import pytest

import sgl_otel
from sgl_otel._core.names import server as names
from sgl_otel.cli import main
from sgl_otel.diagnose.record import (
    ChoiceRecord,
    ChoiceText,
    ChoiceTokens,
    ParsedReply,
    Record,
    RequestText,
    RequestTokens,
    Server,
    ToolCall,
)
from sgl_otel.diagnose.served import ServedModel
from sgl_otel.spans.base import OFF
from sgl_otel.spans.span import start_span
from tests.support import chats
from tests.support.model_server import model_folder

CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.S)


class Engine:
    def __init__(self, folder, **server):
        from transformers import AutoTokenizer

        self.folder, self.tokenizer = folder, AutoTokenizer.from_pretrained(folder)
        self.template = self.tokenizer.chat_template
        server = {"reasoning_parser": "qwen3", "tool_parser": "hermes", **server}
        files = [
            json.loads((folder / f"{each}config.json").read_text()) for each in ("", "generation_")
        ]
        identity = Server("sglang", model=str(folder), context_length=4096, **server)
        self.model = ServedModel(identity, self.tokenizer, *files)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def render(self, chat, template):
        messages = copy.deepcopy(chat.messages)
        for message in messages:
            content = message["content"] or ""
            if isinstance(content, list):
                content = "\n".join(part["text"] for part in content)
            message["content"] = content
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        options = {key: chat.fields[key] for key in chat.fields if key != "response_format"}
        return self.tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            chat_template=template,
            **{"add_generation_prompt": True, **options},
        )

    def record(self, chat, template=None):
        """What a healthy engine would record."""
        rendered = self.render(chat, template or self.template)
        prompt, end = self.encode(rendered), self.tokenizer.eos_token_id
        ids = [*self.encode(chat.answer), end]
        calls = [json.loads(each) for each in CALL.findall(chat.answer)]
        reasoning, _, content = CALL.sub("", chat.answer).rpartition("</think>")
        reply = ParsedReply(
            content.strip() if calls or reasoning else content,
            reasoning.removeprefix("<think>"),
            [ToolCall(each["name"], json.dumps(each["arguments"])) for each in calls],
        )
        choice = ChoiceRecord(
            id="a",
            finish_reason="stop",
            stopped_by="token",
            stop_id=end,
            output_tokens=len(ids),
            text=ChoiceText(raw=chat.answer, reply=reply),
            tokens=ChoiceTokens(ids),
        )
        text = RequestText(chat.messages, chat.fields.get("tools", []), rendered=rendered)
        switches = {k: v for k, v in chat.fields.items() if isinstance(v, bool)}
        record = Record(
            route="/v1/chat/completions",
            chat=True,
            parameters={"temperature": 0, "max_tokens": 64, **switches},
            requested={"temperature": 0, "max_tokens": 64, **switches},
            end_ids=[end],
            prompt_tokens=len(prompt),
            choices=[choice],
            text=text,
            tokens=RequestTokens(prompt),
        )
        if "response_format" in chat.fields:
            record.grammar = "json_schema"
            text.requested_schema = chat.fields["response_format"]["json_schema"]["schema"]
            text.grammar = json.dumps(text.requested_schema)
        return record

    def finish_only(self, record):
        """Derives and checks, with no tracing."""
        self.model.finish(OFF, [record], self.template, with_content=False)
        assert record.checked

    def finish(self, record, template=None, prompts=True):
        """Returns the trace's id."""
        with (
            sgl_otel.region("R"),
            start_span(names.REQUEST_SPAN, {names.REQUEST_IDS: ["a"]}) as span,
        ):
            self.model.finish(span, [record], template or self.template, with_content=prompts)
        assert record.checked
        return format(span.get_span_context().trace_id, "032x")


@pytest.fixture(scope="session")
def family():
    return chats.templates()


@pytest.fixture(scope="session")
def engine(family, tmp_path_factory):
    markers = [family[name] for name in chats.FAMILIES]
    return Engine(chats.checkpoint(tmp_path_factory.mktemp("model"), family["qwen3"], markers))


@pytest.fixture
def smollm2():
    return Engine(Path(model_folder()))


@pytest.fixture(scope="session")
def reference_with(engine, tmp_path_factory):
    @cache
    def make(template):
        folder = tmp_path_factory.mktemp("reference")
        for each in engine.folder.glob("*.json"):
            (folder / each.name).symlink_to(each)
        (folder / "chat_template.jinja").write_text(template, "utf-8")
        return folder

    return make


@pytest.fixture
def edited(engine, tmp_path):
    """An engine on a copy of the checkpoint, with keys of one file replaced."""

    def make(name, **changes):
        folder = shutil.copytree(engine.folder, tmp_path / "edited")
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
        return Engine(folder)

    return make


@pytest.fixture
def command(tracing, capsys):
    def run(*arguments):
        assert sgl_otel.flush().dropped == 0
        status = main(["why", *map(str, arguments), "--source", str(tracing)])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def why(command):
    """The JSON of `why`, with `verdicts` by stage."""

    def run(*arguments):
        status, out, err = command(*arguments, "--json")
        assert out, err
        report = json.loads(out)
        if "stages" in report:
            assert status == (report["cause"] is not None)
            report["verdicts"] = {each["stage"]: each["verdict"] for each in report["stages"]}
        return report

    return run
