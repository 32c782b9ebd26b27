import re

import pytest

import sgl_otel
from sgl_otel.cli import main
from sgl_otel.graph import gdebug
from tests.support.docs import ROOT, blocks

PAGE = "docs/dumps.md"


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield lambda examples: exec("\n".join(examples), {})
    gdebug.disable()


@pytest.mark.slow
def test_the_tutorial_prints_what_the_guide_shows(reader, capsys):
    reader(blocks(PAGE)[:2])
    printed = capsys.readouterr().out
    place = re.match(r"first divergence: layer 17, self_attn.q_proj.output, .*?: ", printed)
    assert place[0] in (ROOT / PAGE).read_text()


@pytest.mark.slow
def test_the_comparison_prints_what_the_guide_shows(reader, capsys):
    sgl_otel.configure()
    reader(blocks("docs/comparing.md"))
    assert main(["dump", "diff", "reference", "healthy"]) == 0
    capsys.readouterr()
    assert main(["dump", "diff", "reference", "broken"]) == 1
    verdict = capsys.readouterr().out.splitlines()[0]
    assert verdict == "first divergence: layers.17.self_attn.o_proj.output"
    assert verdict in (ROOT / "docs/comparing.md").read_text()


def test_the_engine_examples_run(device, reader, capsys):
    sgl_otel.configure()
    reader(blocks(PAGE)[2:])
    assert main(["dump", "show", ".sgl-otel/dumps"]) == 0
    printed = capsys.readouterr().out
    assert printed.partition("\n\n")[2] in (ROOT / PAGE).read_text()
