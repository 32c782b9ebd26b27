"""Agents are recorded once from llama.cpp's server, and then run with no server and no key."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import llama as llama_cpp
from tests.support.docs import ROOT

KEYS = {"OPENAI_API_KEY": "unused", "ANTHROPIC_API_KEY": "unused"}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLAMA_ARG_CHAT_TEMPLATE_FILE", str(Path(__file__).with_name("tools.jinja")))
        with llama_cpp.serve(tmp_path_factory.mktemp("llama") / "server.log") as url:
            yield url


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("python", "agents"),
    [
        (Path(sys.executable), ["openai", "anthropic"]),
        (ROOT / ".venvs/frameworks/bin/python", ["langgraph"]),
    ],
    ids=["clients", "langgraph"],
)
def test_an_agent_gives_the_same_results_offline(python, agents, llama, tmp_path):
    if not python.exists():
        pytest.skip("the frameworks environment is missing: run `make setup`")
    shutil.copy(Path(__file__).with_name("agents.py"), tmp_path / "test_shop.py")
    environment = {name: value for name, value in os.environ.items() if name not in KEYS}

    def run(url, rule, *flags, **keys):
        variables = {"AGENT_URL": url, "AGENT_RULE": rule, "LANGSMITH_TRACING": "false", **keys}
        done = subprocess.run(
            [python, "-m", "pytest", "-q", "--tb=short", "-k", " or ".join(agents), *flags],
            cwd=tmp_path,
            env=environment | variables,
            capture_output=True,
            text=True,
        )
        results = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
        for name in results:
            (tmp_path / f"{name}.json").unlink()
        return results, done.stdout

    recorded, said = run(llama.removesuffix("/v1"), "Be brief.", "--record-calls", **KEYS)
    assert sorted(recorded) == sorted(agents), said[-4000:]
    assert all(result == "tea costs 3 euros" and answer for _, result, answer in recorded.values())

    with socket.socket() as closed:  # Bound and not listening, so a request would be refused.
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        played, said = run(url, "Be brief.")
        assert (played, f"{len(agents)} passed" in said) == (recorded, True), said[-4000:]

        played, said = run(url, "Be thorough.")
        assert (played, f"{len(agents)} failed" in said) == ({}, True), said[-4000:]
        assert len(re.findall(r"- +Be brief\.\nE? +\+ +Be thorough\.", said)) >= len(agents)
