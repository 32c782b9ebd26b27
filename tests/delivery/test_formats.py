"""What a release wrote opens whole in every later one. A sample is never written again."""

import subprocess

import pytest

import sgl_otel
from sgl_otel.journal.losses import read_losses
from tests.support.docs import ROOT
from tests.support.programs import cli
from tests.support.receiver import Receiver


@pytest.fixture(params=[1])
def sample(request, tmp_path):
    archive = ROOT / f"tests/fixtures/data-folder-v{request.param}.tar.gz"
    subprocess.run(["tar", "-xzf", archive, "-C", tmp_path], check=True)
    return tmp_path


def test_a_stored_data_folder_is_read_whole(sample):
    crashed, found = sgl_otel.search(None, source=sample)
    assert (found.name, found.attributes["note"]) == ("SAMPLE", "n" * 70_000)
    assert [(call.prompt, call.completions) for call in found.generations] == [
        ([{"role": "user", "content": "高 \\ \ud800"}], ["first", "second"]),
        ("c" * 200_000, ["A"]),
        ("f" * 2_000_000, ["A"]),
    ]
    assert (crashed.status, crashed.generations[0].prompt) == ("unfinished", "the fatal prompt")
    assert [(loss.kind, loss.count) for loss in read_losses(sample)] == [("spans rejected", 3)]


def test_a_stored_data_folder_can_be_pushed(sample):
    with Receiver() as receiver:
        cli("push", "--source", sample, "--endpoint", receiver.url)
    assert len(receiver.names()) == 6
