import json
import os
import shutil
import signal
import stat
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sgl_otel
from sgl_otel import generation, region
from sgl_otel.journal.losses import read_losses
from tests.support.programs import cli, script
from tests.support.receiver import Receiver


def names_in(directory):
    return sorted(found.name for found in sgl_otel.search(None, source=directory, limit=10_000))


def test_the_data_folder_is_private_and_ignored_by_git(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run(["git", "init", "--quiet"], check=True)
    sgl_otel.configure()
    with region("R"), generation(prompt="x" * (2 << 20)):
        paths = [tmp_path / ".sgl-otel", *(tmp_path / ".sgl-otel").rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}
    assert subprocess.check_output(["git", "status", "--porcelain"]) == b""


@pytest.mark.slow
def test_what_was_open_at_a_kill_comes_back_unfinished_with_its_prompt(tmp_path, monkeypatch):
    done = script(
        """
        import os, sgl_otel
        sgl_otel.configure()
        with sgl_otel.region("R"):
            for number in range(500):  # Past several rotations.
                with sgl_otel.generation("early", prompt=f"{number:<10000}"):
                    pass
            with sgl_otel.generation("last", prompt="the fatal prompt"):
                with sgl_otel.generation("just ended", prompt="Q"):
                    pass
                os.kill(os.getpid(), 9)
        """,
        env={"SGL_OTEL_DIR": tmp_path, "SGL_OTEL_JOURNAL_MB": 12},
        check=False,
    )
    assert done.returncode == -signal.SIGKILL

    def unfinished():
        (found,) = sgl_otel.search("R", source=tmp_path)
        assert (found.status, len(found.generations)) == ("unfinished", 502)
        return [call.prompt for call in found.generations if call.status != "ok"]

    assert unfinished() == ["the fatal prompt"]
    with Receiver() as receiver:
        cli("push", "--source", tmp_path, "--endpoint", receiver.url)
    assert unfinished() == ["the fatal prompt"]
    assert len(receiver.spans) == 503
    assert sorted(span.name for span in receiver.spans if span.status.code) == ["R", "gen last"]


def test_a_forked_child_does_not_keep_its_dead_parent_alive(tmp_path):
    done = script(
        """
        import os, time, sgl_otel
        sgl_otel.configure()
        with sgl_otel.region("R"):
            parent = os.getpid()
            if os.fork():
                os._exit(0)
            while os.getppid() == parent:
                time.sleep(0.01)
            print(*[found.status for found in sgl_otel.search("R")], flush=True)
            os._exit(0)
        """,
        env={"SGL_OTEL_DIR": tmp_path},
    )
    assert done.stdout == "unfinished\n"


def test_the_journal_rotates_keeps_to_its_budget_and_reports_deletions(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("SGL_OTEL_JOURNAL_MB", "1")
    sgl_otel.configure(directory=tmp_path)
    for number in range(1_000):
        region(f"R{number:04}", {"text": f"{number:<3000}"}).end()
    kept = names_in(tmp_path)
    dropped = sgl_otel.flush().dropped
    sgl_otel.shutdown()
    assert sum(path.stat().st_size for path in (tmp_path / "journal").iterdir()) <= 1 << 20
    assert kept == [f"R{number:04}" for number in range(dropped, 1_000)]
    assert [loss.count for loss in read_losses(tmp_path)] == [dropped]
    assert caplog.text.count("disk budget") == 1


def test_a_full_disk_costs_counted_spans_and_spoils_no_later_one(tmp_path):
    done = script(
        """
        import resource, sgl_otel
        sgl_otel.configure()
        sgl_otel.region("before").end()
        resource.setrlimit(resource.RLIMIT_FSIZE, (5_000, -1))
        for _ in range(3):
            sgl_otel.region("lost", {"text": "x" * 9_000}).end()
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        sgl_otel.region("after").end()
        print(sgl_otel.flush().dropped)
        """,
        env={"SGL_OTEL_DIR": tmp_path},
    )
    assert (done.stdout, done.stderr.count("cannot write spans")) == ("3\n", 1)
    assert names_in(tmp_path) == ["after", "before"]


def test_a_folder_that_cannot_be_written_costs_a_counted_warning(tmp_path, caplog):
    (tmp_path / "file").touch()  # Unlike a folder's mode, this stops root too.
    sgl_otel.configure(directory=tmp_path / "file" / "data")
    with region("R"), generation(prompt="x" * (2 << 20)):
        pass
    assert sgl_otel.flush().dropped == 2
    assert caplog.text.count("SGL_OTEL_DIR") == 1


def test_recording_goes_on_after_the_folder_is_deleted(tracing):
    region("deleted").end()
    shutil.rmtree(tracing)
    region("after").end()
    assert names_in(tracing) == ["after"]


@pytest.fixture(scope="module")
def segment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("whole")
    sgl_otel.configure(directory=directory)
    for number in range(5):
        region(f"R{number}", {"text": "高\n"}).end()
    sgl_otel.shutdown()
    (path,) = directory.glob("journal/*.jsonl")
    return path


@settings(max_examples=150)
@given(data=st.data())
@pytest.mark.slow
def test_a_journal_cut_at_any_byte_yields_every_whole_record(segment, tmp_path_factory, data):
    whole = segment.read_bytes()
    ends = [offset for offset, byte in enumerate(whole) if byte == ord("\n")]
    near_an_end = st.sampled_from([end + step for end in ends for step in (-1, 0, 1)])
    cut = data.draw(st.integers(0, len(whole)) | near_an_end)
    directory = tmp_path_factory.mktemp("cut")
    (directory / "journal").mkdir()
    (directory / "journal" / segment.name).write_bytes(whole[:cut])
    assert names_in(directory) == [f"R{n}" for n, end in enumerate(ends[3::2]) if end < cut]


def test_push_counts_torn_lines_and_sends_the_rest(segment, tmp_path):
    header, origin, *lines = segment.read_bytes().splitlines(keepends=True)
    lines = lines[1::2]  # Each span has a line for its start too.
    (tmp_path / "journal").mkdir()
    damaged = [header, origin, lines[0], lines[1][:99] + b"\n", *lines[2:4], lines[4][:-9]]
    (tmp_path / "journal" / segment.name).write_bytes(b"".join(damaged))
    with Receiver() as receiver:
        done = cli("push", "--source", tmp_path, "--endpoint", receiver.url, "--json")
    assert json.loads(done.stdout) == {"sent": 3, "pending": 0, "dropped": 2}
    assert receiver.names() == ["R0", "R2", "R3"]


def test_a_newer_format_is_refused_and_left_alone(segment, tmp_path):
    (tmp_path / "journal").mkdir()
    newer = tmp_path / "journal" / segment.name
    newer.write_bytes(segment.read_bytes().replace(b'"format":2', b'"format":99'))
    with pytest.raises(sgl_otel.Error, match="upgrade sgl-otel"):
        sgl_otel.search(None, source=tmp_path)
    done = cli("push", "--source", tmp_path, "--endpoint", Receiver().url, check=False)
    assert (done.returncode, "upgrade sgl-otel" in done.stderr) == (2, True)
    assert os.listdir(newer.parent) == [newer.name]


def test_an_unfinished_span_keeps_numbers_that_json_lacks(tmp_path):
    source = """
        import os, sgl_otel
        sgl_otel.configure()
        with sgl_otel.region("R", {"limit": float("inf"), "ratio": 0.5}):
            os._exit(0)
    """
    script(source, env={"SGL_OTEL_DIR": tmp_path})

    (found,) = sgl_otel.search("R", tmp_path)
    assert (found.attributes["limit"], found.attributes["ratio"]) == (float("inf"), 0.5)
