"""What a release wrote opens whole in every later one. A sample is never written again."""

import subprocess

import pytest

import sgl_otel
from sgl_otel.cli import main
from sgl_otel.journal import segments
from sgl_otel.journal.losses import read_losses
from tests.support.docs import ROOT
from tests.support.programs import cli
from tests.support.receiver import Receiver
from tests.support.recorded import everything_in

SPANS = {"v1": 6, "v2": 7}


def unpacked(version, folder):
    folder.mkdir(exist_ok=True)
    archive = ROOT / f"tests/fixtures/data-folder-v{version}.tar.gz"
    subprocess.run(["tar", "-xzf", archive, "-C", folder], check=True)
    return folder


@pytest.fixture(params=range(1, segments.FORMAT + 1))
def sample(request, tmp_path):
    return unpacked(request.param, tmp_path / f"v{request.param}")


def test_a_stored_data_folder_is_read_whole(sample):
    crashed, found = sgl_otel.search(None, source=sample)
    assert (found.name, found.attributes["note"]) == ("SAMPLE", "n" * 70_000)
    assert [(call.prompt, call.completions) for call in found.generations] == [
        ([{"role": "user", "content": "高 \\ \ud800"}], ["first", "second"]),
        ("c" * 200_000, ["A"]),
        ("f" * 2_000_000, ["A"]),
    ]
    assert (crashed.status, crashed.generations[-1].prompt) == ("unfinished", "the fatal prompt")
    assert [(loss.kind, loss.count) for loss in read_losses(sample)] == [("spans rejected", 3)]


def test_a_stored_exchange_is_read_whole(tmp_path):
    call = sgl_otel.search("CRASHED", unpacked(2, tmp_path))[0].generations[0]
    assert call.request["messages"][1] == {"role": "user", "content": "Weather? " * 20}
    assert [tool["function"]["name"] for tool in call.request["tools"]][-1] == "tool_9"
    assert (call.response["id"], call.tool_calls[0]["arguments"]) == ("r1", {"city": "Rome"})


def test_a_stored_data_folder_can_be_pushed(sample):
    with Receiver() as receiver:
        cli("push", "--source", sample, "--endpoint", receiver.url)
    assert len(receiver.names()) == SPANS[sample.name]


def test_formats_share_a_folder_and_its_backlog_is_sent(sample):
    with Receiver() as receiver:
        for path in sample.glob("journal/*"):
            header, rest = path.read_bytes().split(b"\n", 1)
            endpoint = f'"endpoint":"{receiver.url}/v1/traces"'.encode()
            path.write_bytes(header.replace(b'"endpoint":null', endpoint) + b"\n" + rest)
        sgl_otel.configure(directory=sample, endpoint=receiver.url)
        sgl_otel.region("NEW").end()
        assert sgl_otel.flush(30).sent == SPANS[sample.name] + 1
    assert [each.name for each in sgl_otel.search(None, sample)] == ["NEW", "CRASHED", "SAMPLE"]


def test_a_stored_data_folder_can_be_pruned(sample):
    assert main(["prune", "--source", str(sample), "--region", "SAMPLE"]) == 0
    assert not any(each * 100 in everything_in(sample) for each in "ncf")
    [crashed] = sgl_otel.search(None, sample)
    assert crashed.generations[-1].prompt == "the fatal prompt"


def test_a_backend_gets_the_same_spans_from_either_format(tmp_path):
    """Both hold the same region. The first was made before long prompts lost their middle."""
    differ = ("sgl.content.uri", "gen_ai.input.messages")

    def fields(owner):
        return {each.key: each.value for each in owner.attributes if each.key not in differ}

    sent = []
    for version in (1, 2):
        with Receiver() as receiver:
            folder = unpacked(version, tmp_path / str(version))
            assert main(["push", "--source", str(folder), "--endpoint", receiver.url]) == 0
        sent.append(
            [
                (span.name, span.kind, span.status, fields(span), list(map(fields, span.events)))
                for span in receiver.spans[:4]
            ]
        )
    assert sent[0] == sent[1]
