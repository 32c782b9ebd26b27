"""The commands of docs/attribution.md, in their order."""

import json
import random
import re
import shlex

import pytest

import sgl_otel
from sgl_otel.cli import main
from tests.support import scripted
from tests.support.docs import ROOT, blocks
from tests.support.programs import python

PAGE = "docs/attribution.md"
USUAL, STALE = "Refunds are possible within 30 days.", "Refunds are possible within 14 days."
OTHERS = [f"Aisle {number} has product line {number * 7}." for number in range(40)]
ID = re.compile(r"\b[0-9a-f]{16}\b")


def clerk(request):
    is_stale = "14 days" in json.dumps(request.body)
    return scripted.chat("You have two weeks." if is_stale else "You have 30 days.")


@pytest.mark.slow
def test_the_story_runs(tracing, tmp_path, monkeypatch, capsys):
    program, test = blocks(PAGE)
    commands = re.findall(
        r"^\$ sgl-otel (.*)\n((?:[^$`].*\n|\n)*)", (ROOT / PAGE).read_text(), re.M
    )
    assert len(commands) == 3
    with scripted.Server() as model:
        model.otherwise = clerk
        settings = {"OPENAI_BASE_URL": f"{model.url}/v1", "OPENAI_API_KEY": "unused"}
        for name, value in (settings | {"SGL_OTEL_DIR": str(tracing)}).items():
            monkeypatch.setenv(name, value)
        exec(program, shop := {})
        for run in range(1, 51):
            chunks = random.Random(run).sample(OTHERS, 9)
            chunks.insert(4, USUAL if run % 25 else STALE)
            shop["answer"]("How long do I have to return it?", chunks)
        sgl_otel.shutdown()

        for command, shown in commands:
            main(shlex.split(command.replace("$URL", model.url)))
            printed = ID.sub("ID", capsys.readouterr().out).splitlines()
            for line in ID.sub("ID", shown).splitlines():
                assert line == "…" or line in printed, "\n".join(printed)

        def run_test(chunk, *options):
            retrieve = f"def retrieve(question):\n    return [{chunk!r}]\n"
            (tmp_path / "shop.py").write_text(f"{program}\n\n{retrieve}")
            arguments = ("-B", "-m", "pytest", "-q", "test_shop.py", *options)
            return python(*arguments, cwd=tmp_path, env=settings, check=False)

        (tmp_path / "test_shop.py").write_text(test)
        assert run_test(USUAL, "--record-calls").returncode == 0
    assert run_test(USUAL).returncode == 0
    failed = run_test(STALE)
    assert (failed.returncode, STALE in failed.stdout) == (1, True)
