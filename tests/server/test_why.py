"""`why` and the server's own checks, on requests that SGLang served."""

import json

import sgl_otel
from sgl_otel.cli import main
from tests.support.model_server import MODEL
from tests.support.waiting import eventually

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TOOL = {"type": "function", "function": {"name": "get_time", "parameters": {"type": "object"}}}


def causes(server, name, capsys, **fields):
    """The cause that `why` names, and the one that the server marked."""
    body = {"model": MODEL, "messages": QUESTION, "temperature": 0, "max_tokens": 2, **fields}
    server.post("/v1/chat/completions", body, headers={"x-sgl-region": name}).raise_for_status()
    eventually(lambda: sgl_otel.search(name, server.data, status="ok"))
    [region] = sgl_otel.search(name, server.data)
    main(["why", region.trace_id, "--source", str(server.data), "--json"])
    cause = json.loads(capsys.readouterr().out)["cause"]
    [request] = [each for each in region.spans if each.name.endswith(".request")]
    return cause and cause["kind"], request.attributes.get("sgl.cause.kind")


def test_the_server_marks_what_why_names(recording, name, capsys):
    for number, (fields, kind) in enumerate(
        [
            ({"ignore_eos": True}, None),
            ({"temprature": 0}, "field ignored"),
            ({"tools": [TOOL]}, "tools missing"),  # SmolLM2's template has no place for them.
        ]
    ):
        assert causes(recording, f"{name}-{number}", capsys, **fields) == (kind, kind)
