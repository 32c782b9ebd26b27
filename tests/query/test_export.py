"""`sgl-otel export`, and an export as a source."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import pytest

import sgl_otel
from sgl_otel.journal.codec import Encoder
from sgl_otel.journal.reader import SegmentReader
from sgl_otel.spans.span import start_span
from tests.support.conversations import call, chat

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "bug.zip"


@pytest.mark.parametrize("name", ["TEXT_LONG", "OUTER", "CRASH", "FAILS"])
def test_an_export_from_any_source_gives_the_same_records(source, cli, file, monkeypatch, name):
    (region,) = sgl_otel.search(name, source)
    assert cli("export", region.trace_id, "-o", file, "--source", source).status == 0
    monkeypatch.setenv("SGL_OTEL_DIR", str(file.parent / "elsewhere"))
    assert sgl_otel.search(name, file) == [region]
    assert list(file.parent.iterdir()) == [file]


def test_it_says_what_is_in_it_and_every_command_opens_it(tracing, cli, file):
    chat(1, "OTHER", rewrite=lambda history, turn: "someone else's")
    trace_id = chat(3)
    said = cli("export", "last", "-o", file).out
    assert "4 spans" in said
    assert "3 prompts" in said
    assert b"someone else" not in zipfile.ZipFile(file).read("spans.jsonl")
    for command in (
        f"show {trace_id[:8]}",
        "diff last last",
        "stats --region R",
        "search --limit 1",
    ):
        assert cli(*command.split(), "--source", file).out == cli(*command.split()).out
    assert cli("prefix", "--source", file).status == 0
    assert "no new spans" in cli("tail", "--source", file).err
    assert "a folder that exists" in cli("export", "last", "-o", file.parent).err


def record_shared_step(mode="full"):
    """Two traces and an untraced request in one batch, with a padding row. Returns the first."""
    import torch

    from sgl_otel.graph import batch, gdebug

    gdebug.enable(wait=True, mode=mode)
    with sgl_otel.region("THEIRS") as theirs:
        pass
    with sgl_otel.region("OURS") as ours:
        call("a prompt", "a completion")
        requests = [
            ("theirs", 3, theirs.context),
            ("ours", 2, ours.context),
            ("theirs-too", 1, None),
        ]
        tokens = torch.tensor([7771, 7772, 7773, 11, 12, 7774])
        with batch.batch_step(
            [batch.BatchRequest(*each) for each in requests],
            token_ids=tokens,
            positions=torch.arange(6),
        ):
            gdebug.capture_tensor("hidden", torch.arange(6.0).bfloat16()[:, None].repeat(1, 4), 0)
            gdebug.capture_tensor("logits", torch.arange(3.0)[:, None].repeat(1, 5))
            gdebug.capture_tensor("cache", torch.ones(50, 2))
    gdebug.disable()
    return ours, theirs


def assert_only_our_rows(file, cli):
    (region,) = sgl_otel.search(None, file)
    (uri,) = region.dumps
    dump = sgl_otel.load_dump(uri, "np", padding=True)
    assert {key: values[:, 0].tolist() for key, values in dump.items()} == {
        "layers.0.hidden": [3, 4],
        "logits": [1],
    }
    assert (dump.info.token_ids, dump.info.positions) == ((11, 12), (3, 4))
    assert [each.id for each in dump.info.requests] == ["ours"]
    assert region.generations[0].prompt == "a prompt"
    assert "hidden" in cli("dump", "show", "last", "--source", file).out
    compared = cli("dump", "diff", "last", region.trace_id, "--source", file, "--json")
    assert json.loads(compared.out)["first_divergence"] is None


@pytest.mark.slow
def test_a_shared_dump_keeps_only_the_traces_own_rows_and_tokens(tracing, cli, file):
    ours, theirs = record_shared_step()
    assert "other traces' rows were removed" in cli("export", ours.trace_id, "-o", file).out
    assert_only_our_rows(file, cli)
    with zipfile.ZipFile(file) as archive:
        held = b"".join(map(archive.read, archive.namelist()))
    assert not any(each.encode() in held for each in ("theirs", theirs.trace_id, "7771,", "7774]"))

    assert cli("export", "last", "--source", file, "-o", file).status == 0
    assert_only_our_rows(file, cli)
    cli("export", ours.trace_id, "-o", file, "--no-dumps")
    assert sgl_otel.search(None, file)[0].dumps == []

    sgl_otel.shutdown()
    cli("export", ours.trace_id, "-o", file, "--source", tracing.rename(file.parent / "moved"))
    assert_only_our_rows(file, cli)


@pytest.mark.slow
def test_statistics_of_a_shared_step_are_left_out_aloud(tracing, cli, file):
    ours, _ = record_shared_step("stats")
    assert "Left out 1 dump" in cli("export", ours.trace_id, "-o", file).err


@pytest.mark.parametrize("version", [1, 2])
def test_each_released_format_opens_whole(version, cli):
    assert_only_our_rows(FIXTURES / f"export-v{version}.zip", cli)


def rewrite(file, compression=zipfile.ZIP_DEFLATED, **changes):
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, changes.get(name.partition(".")[0], bytes)(data))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.write_text("text"), "not a data folder or a whole export"),
        (lambda file: file.write_bytes(file.read_bytes()[:-30]), "copy it again"),
        (lambda file: rewrite(file, spans=lambda data: data[:-9]), "copy it again"),
        (lambda file: rewrite(file, spans=lambda data: b""), "copy it again"),
        (lambda file: rewrite(file, spans=lambda d: d.replace(b':"R"', b":3")), "malformed"),
        (lambda file: rewrite(file, spans=lambda data: bytes(33 << 20)), "would unpack to"),
        (lambda file: rewrite(file, zipfile.ZIP_BZIP2), "with deflate"),
        (lambda file: rewrite(file, manifest=lambda d: d.replace(b":2,", b":3,")), "upgrade"),
    ],
)
def test_a_file_that_is_not_a_sound_export_is_refused(tracing, cli, file, spoil, message):
    cli("export", chat(1), "-o", file)
    spoil(file)
    done = cli("show", "last", "--source", file)
    assert (done.status, message in done.err) == (2, True), done.err


def test_a_dump_link_is_never_followed_out_of_the_file(tracing, cli, file):
    with sgl_otel.region("R"):
        start_span("graph.step", {"placeholder": (file.parent / "private").as_uri()}).end()
    cli("export", "last", "-o", file)

    def linked(data):
        lines = Encoder()
        for span in SegmentReader(io.BytesIO(data)).spans():
            span.attributes["sgl.dump.uri"] = span.attributes.pop("placeholder", "")
            yield lines.encode(span)

    rewrite(file, spans=lambda data: b"".join(linked(data)))
    assert json.loads(cli("search", "--source", file, "--json").out)["regions"][0]["dumps"] == []


def test_an_export_that_was_unpacked_or_packed_in_a_folder_is_named(tracing, cli, file):
    cli("export", chat(1), "-o", file)
    shutil.unpack_archive(file, file.parent / "bug")
    shutil.make_archive(file.parent / "again", "zip", file.parent, "bug")
    for name, message in (("bug", "was unpacked"), ("again.zip", "no manifest.json at its top")):
        done = cli("search", "--source", file.parent / name)
        assert (done.status, message in done.err) == (2, True)
