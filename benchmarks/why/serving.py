"""Sends the trials to a real engine, and keeps its traces with a list of what each should show."""

import json
import shutil
import time
import uuid
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.why import plugin, trials
from benchmarks.why.trials import EDITED, SOUND, Trial
from tests.support import chats, sglang_server, vllm_server
from tests.support.model_server import MODEL, ModelServer

ENGINES = ("sglang", "vllm")


def prepare(folder: Path) -> None:
    """The sound checkpoint, its spoiled copy, and a reference for each family's template."""
    templates = chats.templates()
    markers = [templates[name] for name in chats.FAMILIES]
    sound = chats.checkpoint(folder / SOUND, templates["qwen3"], markers)
    settings = json.loads((sound / "generation_config.json").read_text())
    settings["eos_token_id"] = [settings["eos_token_id"], 0]
    (sound / "generation_config.json").write_text(json.dumps(settings))
    trials.edit_checkpoint(shutil.copytree(sound, folder / EDITED, dirs_exist_ok=True))
    for family in chats.FAMILIES:
        reference = shutil.copytree(sound, folder / "references" / family, dirs_exist_ok=True)
        (reference / "chat_template.jinja").write_text(templates[family], "utf-8")


def start(engine: str, which: str, folder: Path) -> ModelServer:
    home, model = folder / f"{engine}-{which}", folder / which
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir()
    (script := home / "script.json").write_text(json.dumps({"ids": [0], "bug": None}))
    env = {"SGL_OTEL": "1", "SGL_OTEL_SERVER_PROMPTS": "1", plugin.SCRIPT: str(script)}
    flags = ["--load-format", "dummy", *["--reasoning-parser", "qwen3"] * (which == SOUND)]
    parser = "pythonic" if which == EDITED else "qwen" if engine == "sglang" else "hermes"
    flags += ["--tool-call-parser", parser, "--trust-request-chat-template"]
    if engine == "sglang":
        flags += ["--model-path", str(model), "--allow-auto-truncate", "--skip-server-warmup"]
        return sglang_server.Server(home, *flags, env=env, plugin=plugin.__name__)
    flags += ["--enable-auto-tool-choice", "--no-async-scheduling"]
    flags += ["--max-model-len", "2048", "--max-num-batched-tokens", "8192"]
    env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    return vllm_server.VllmServer(home, *flags, env=env, plugin=plugin.__name__, model=model)


def serve(engine: str, which: str, folder: Path) -> None:
    """Writes `trials.json` beside the server's data folder."""
    templates = chats.templates()
    tokenizer = Tokenizer.from_file(str(folder / SOUND / "tokenizer.json"))
    everything = [*trials.FAULTS, *trials.healthy(templates)]
    home, sent = folder / f"{engine}-{which}", []
    with start(engine, which, folder) as server:
        server.wait()
        for trial in everything:
            if trial.server == which and trial.only in (None, engine):
                body = _body(engine, trial, templates[trial.family])
                answer = _send(server, home, trial, body, tokenizer.encode(trial.says).ids)
                if not trial.stage and "<think>" in answer["reply"]:
                    # After some prompts vLLM's parser expects no reasoning, so a model has none.
                    says = trial.says.partition("</think>")[2].removeprefix("\n\n")
                    answer = _send(server, home, trial, body, tokenizer.encode(says).ids)
                sent.append(answer)
        time.sleep(1)  # For the server's checks of the last request.
        assert not server.warnings(), server.warnings()
    (home / "trials.json").write_text(json.dumps(sent, indent=1, ensure_ascii=False))


def _body(engine: str, trial: Trial, template: str) -> dict:
    body = {"model": MODEL, "temperature": 0, "max_tokens": 100, **trial.body}
    if "prompt" not in body and "input" not in body:
        body.setdefault("messages", [chats.QUESTION])
    if trial.edit:
        assert trial.edit[0] in template, trial.name
        template = template.replace(*trial.edit)
    if trial.edit or trial.family != "qwen3":  # Each engine lets a request bring its template.
        own = {**body.get("chat_template_kwargs", {}), "chat_template": template}
        body |= {"chat_template_kwargs": own} if engine == "sglang" else {"chat_template": template}
    return {name: value for name, value in body.items() if value is not None}


def _send(server: ModelServer, home: Path, trial: Trial, body: dict, ids: list[int]) -> dict:
    (home / "next.json").write_text(json.dumps({"ids": ids, "bug": trial.bug}))
    (home / "next.json").replace(home / "script.json")
    trace_id = uuid.uuid4().hex
    headers = {"traceparent": f"00-{trace_id}-{trace_id[:16]}-01", "x-sgl-region": "trial"}
    reply = server.post(trial.route, body, headers=headers)
    facts = {"name": trial.name, "stage": trial.stage, "family": trial.family}
    return {**facts, "trace_id": trace_id, "status": reply.status_code, "reply": reply.text}
