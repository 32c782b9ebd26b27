"""Dumps in a real S3 bucket."""

import json
import time

import pytest
import s3fs
import torch
from fsspec.implementations.memory import MemoryFileSystem

import sgl_otel
from sgl_otel.dumps import diff
from sgl_otel.dumps.series import dump_files, missing_steps
from sgl_otel.graph import gdebug
from sgl_otel.graph.output import writer
from tests.support import seaweed
from tests.support.dumps import record_run
from tests.support.programs import cli, script

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with seaweed.running(tmp_path_factory.mktemp("seaweed")) as running:
        yield running


def run(*values):
    for value in values:
        with gdebug.step(request_ids=["a", "b"]):
            gdebug.capture_tensor("x", torch.tensor([[value], [-value], [0]]))


def uris(recorded):
    return [span.attributes["sgl.dump.uri"] for span in recorded.spans()]


def test_a_link_to_the_bucket_works_from_another_process(server, recorded, tmp_path):
    gdebug.enable(directory="s3://dumps/team a/")
    run(1, 2)
    _, second = uris(recorded)
    assert second.startswith("s3://dumps/team a/")
    assert recorded.files() == []
    assert sgl_otel.load_dump(second, request="b")["x"].tolist() == [[-2]]
    shown = json.loads(cli("dump", "show", "s3://dumps/team a", "--json").stdout)
    assert (shown["uri"], shown["taps"][0]["real"]["max"]) == (second, 2)
    local = record_run(tmp_path / "local", [{"x": torch.tensor([[n], [-2]])} for n in (1, 2)])
    first = diff(local, "s3://dumps/team a").first_divergence
    assert (first.step, first.row, first.request) == (0, 1, "b")


def test_dumps_are_uploaded_at_exit_through_a_host_name(server, tmp_path):
    program = """
        import torch
        from sgl_otel.graph import gdebug
        with gdebug.step():
            gdebug.capture_tensor("x", torch.arange(3))
    """
    variables = {"SGLANG_GRAPH_DEBUG": 1, "SGLANG_GRAPH_DEBUG_DIR": "s3://dumps/exit"}
    script(program, env={**server.environment("localhost"), **variables, "SGL_OTEL_DIR": tmp_path})
    ((uri,),) = [region.dumps for region in sgl_otel.search(None, source=tmp_path)]
    assert uri.startswith("s3://dumps/exit/")
    assert sgl_otel.load_dump(uri, "np")["x"].tolist() == [0, 1, 2]


def test_a_bucket_keeps_to_the_budget_across_runs_and_counts_its_missing_steps(server, recorded):
    for first in (0, 3):
        gdebug.enable(directory="s3://dumps/budget", disk_bytes=3000)
        run(first, first + 1, first + 2)
        with gdebug.step():
            gdebug.capture_tensor("too large", torch.zeros(1000))
        gdebug.disable()
    files = dump_files("s3://dumps/budget")
    assert sorted(int(sgl_otel.load_dump(file.location)["x"][0]) for file in files) == [2, 3, 4, 5]
    assert missing_steps("s3://dumps/budget", files) == 4  # two deleted, and each run's last


def test_dumps_are_found_in_the_bucket_they_were_copied_to(server, recorded):
    run(5)
    (uri,), (path,) = uris(recorded), recorded.files()
    s3fs.S3FileSystem().put_file(str(path), f"dumps/copy/{path.parent.name}/{path.name}")
    path.unlink()
    assert sgl_otel.load_dump(uri, root="s3://dumps/copy")["x"].tolist() == [[5], [-5]]
    with pytest.raises(sgl_otel.Error, match="does not exist"):
        sgl_otel.load_dump("s3://dumps/copy/step-000009.rank0.safetensors")


def test_dumps_that_the_store_never_takes_are_linked_where_they_are(server, recorded, monkeypatch):
    monkeypatch.setattr(writer, "UPLOAD_PATIENCE", 0.5)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    s3fs.S3FileSystem.clear_instance_cache()
    gdebug.enable(directory="s3://dumps/refused")
    run(7)
    gdebug.disable()
    s3fs.S3FileSystem.clear_instance_cache()
    (span,) = recorded.spans()
    assert span.attributes["sgl.dump.uri"].startswith("file://")
    assert span.attributes["sgl.dump.upload_failed"]
    assert sgl_otel.load_dump(span.attributes["sgl.dump.uri"])["x"].tolist() == [[7], [-7]]


def test_an_outage_loses_nothing_and_links_nothing_early(server, recorded, caplog):
    gdebug.enable(directory="s3://dumps/outage")
    run(1)
    (before,) = uris(recorded)
    server.kill()
    run(2, 3, 4)
    deadline = time.monotonic() + 60
    while "cannot upload" not in caplog.text and time.monotonic() < deadline:
        assert sgl_otel.flush(0.2).pending >= 3
    assert "cannot upload to s3://dumps/outage" in caplog.text
    assert [u for r in sgl_otel.search(None, source=recorded.directory) for u in r.dumps] == [
        before
    ]
    with pytest.raises(sgl_otel.Error, match=r"cannot read s3://.*check the address"):
        sgl_otel.load_dump(before)
    server.start()
    assert [int(sgl_otel.load_dump(uri)["x"][0]) for uri in uris(recorded)[1:]] == [2, 3, 4]
    assert recorded.files() == []


def test_each_store_that_fails_gets_its_own_warnings(recorded, monkeypatch, caplog):
    def refuse(*_):
        raise PermissionError("read-only")

    monkeypatch.setattr(writer, "UPLOAD_PATIENCE", 0.1)
    monkeypatch.setattr(MemoryFileSystem, "put_file", refuse)
    for store in ("memory://first", "memory://second"):
        gdebug.enable(directory=store)
        run(1)
        deadline = time.monotonic() + 60
        while f"cannot upload to {store}" not in caplog.text and time.monotonic() < deadline:
            sgl_otel.flush(0.1)
        gdebug.disable()
        assert f"cannot upload to {store}" in caplog.text
        assert f"dumps were not uploaded to {store}" in caplog.text


def test_a_store_without_atomic_uploads_gets_whole_files_only(recorded):
    gdebug.enable(directory="memory://dumps")
    run(3)
    (uri,) = uris(recorded)
    assert sgl_otel.load_dump(uri)["x"].tolist() == [[3], [-3]]


def test_an_unknown_scheme_is_refused_at_once(recorded):
    with pytest.raises(sgl_otel.Error, match="cannot use s4://"):
        gdebug.enable(directory="s4://dumps")


def test_a_url_without_the_extra_names_it():
    program = "import sys, sgl_otel; sys.modules['fsspec'] = None; sgl_otel.load_dump('s3://a/b')"
    assert "pip install '.[remote]'" in script(program, check=False).stderr
