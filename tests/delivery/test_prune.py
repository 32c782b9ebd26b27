"""`sgl-otel prune`."""

import json
import shutil
import threading
import time

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import sgl_otel
from sgl_otel import generation, region
from sgl_otel.cli import main
from sgl_otel.dumps import load_dump
from sgl_otel.dumps.header import encode_metadata
from sgl_otel.dumps.records import RequestRows, StepInfo, Tap
from sgl_otel.journal.writer.files import OpenSegment
from sgl_otel.spans.regions import start_region
from sgl_otel.spans.span import start_span
from tests.support.programs import script
from tests.support.receiver import Receiver

DAY_NS = 86_400 * 10**9
LONG = "x" * (1 << 20)


@pytest.fixture
def prune(tracing, capsys):
    def run(*arguments, status=0, source=tracing):
        assert main(["prune", "--source", str(source), "--json", *arguments]) == status
        out, err = capsys.readouterr()
        return err if status == 2 else json.loads(out)

    return run


def files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def holds(directory, text):
    return any(text.encode() in data for data in files(directory).values())


def say(name, *prompts):
    with region(name) as span:
        for prompt in prompts:
            with generation(prompt=prompt):
                pass
    return span.trace_id


def names(directory):
    found = sgl_otel.search(None, directory, limit=None)
    assert found.complete
    return sorted(each.name for each in found)


def write_dump(folder, step, traces, *, rows_known=True, days_old=0):
    """Two rows for each trace, filled with its position in the batch."""
    values = np.repeat(np.arange(len(traces)), 2)[:, None] * np.ones(7)
    tensors = {"hidden": values.astype(ml_dtypes.bfloat16), "weight": np.ones((9, 9), np.float32)}
    taps = [
        Tap("hidden", "hidden", None, "BF16", values.shape),
        Tap("weight", "weight", None, "F32", (9, 9)),
    ]
    requests = tuple(
        RequestRows(f"request-{at}", *((2 * at, 2 * at + 2) if rows_known else (None, None)), each)
        for at, each in enumerate(traces)
    )
    info = StepInfo(
        *("run", step, 0, "eager", time.time_ns() - days_old * DAY_NS),
        rows=len(values),
        requests=requests,
        token_ids=tuple(range(100, 100 + len(values))),
    )
    path = folder / "run" / f"step-{step:06d}.rank0.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, path, encode_metadata(info, taps))
    return path


@pytest.mark.parametrize("is_running", [True, False])
def test_a_traces_text_is_nowhere_afterwards_and_the_others_are_whole(prune, tracing, is_running):
    say("before", "kept", "shared" + LONG)
    trace_id = say("doomed", "private", "private" + LONG, "shared" + LONG)
    say("after", "kept")
    if not is_running:
        sgl_otel.shutdown()
    untouched = files(tracing)
    planned = prune("--trace", trace_id[:12], "--dry-run")
    (tracing / "index.sqlite").unlink()
    assert files(tracing) == untouched

    done = prune("--trace", trace_id[:12])
    assert done == {**planned, "dry_run": False}
    assert done["spans"] == 4
    assert "another trace has them too" in done["notes"][0]
    assert not any(holds(tracing, text) for text in ("private", "doomed", trace_id))
    assert names(tracing) == ["after", "before"]
    assert sgl_otel.search("before", tracing)[0].generations[1].prompt == "shared" + LONG


def test_a_pruned_span_is_neither_sent_nor_counted(prune, tracing):
    receiver = Receiver()
    sgl_otel.configure(directory=tracing, endpoint=receiver.url)
    say("first")
    done = prune("--trace", say("doomed", "private"))
    say("last")
    assert (done["unsent_spans"], "2 unsent spans" in done["notes"][0]) == (2, True)
    assert sgl_otel.flush(0).pending == 2
    with receiver:
        result = sgl_otel.flush(30)
    assert (result.sent, result.dropped, receiver.names()) == (2, 0, ["first", "last"])


def test_it_says_that_a_backend_keeps_what_it_has(prune, tracing):
    with Receiver() as receiver:
        sgl_otel.configure(directory=tracing, endpoint=receiver.url)
        trace_id = say("sent")
        sgl_otel.flush(30)
    done = prune("--trace", trace_id)
    assert done["unsent_spans"] == 0
    assert done["notes"] == [
        f"{receiver.url}/v1/traces keeps what it was already sent: delete it there too."
    ]


def test_trace_can_be_repeated(prune, tracing):
    first, _, last = say("first"), say("kept"), say("last")
    assert "no trace" in prune("--trace", first, "--trace", "f" * 32, status=2)
    assert prune("--trace", first, "--trace", last)["traces"] == 2
    assert names(tracing) == ["kept"]


def test_one_user_is_erased_from_text_dumps_and_index(prune, tracing):
    system = {"role": "system", "content": "Be brief. " * 20}
    for step, user in enumerate(["alice", "bob", "alice"]):
        messages = [system]
        with region("chat", {"user.id": f"id-of-{user}"}) as span:
            for turn in range(3):
                messages = [*messages, {"role": "user", "content": f"{user} says {turn}. " * 20}]
                with generation(prompt=messages) as call:
                    call.completion(f"Dear {user}")
        write_dump(tracing / "dumps", step, [span.trace_id])
    [before] = sgl_otel.search(None, tracing, attributes={"user.id": "id-of-bob"})

    done = prune("--attribute", "user.id=id-of-alice")
    assert (done["traces"], done["spans"], done["dumps"]) == (2, 8, 2)
    assert not holds(tracing, "alice")
    assert sgl_otel.search(None, tracing) == [before]


def test_a_filter_finds_a_region_that_is_still_open(prune, tracing):
    with region("chat", {"user.id": 7}):
        with generation(prompt="private"):
            pass
        assert "Still open" in prune("--attribute", "user.id=7", status=1)["remaining"][0]
        assert not holds(tracing, "private")


def test_a_running_writer_writes_a_pruned_text_again_when_a_later_trace_has_it(prune, tracing):
    prune("--trace", say("doomed", "repeated"))
    say("later", "repeated")
    assert sgl_otel.search("later", tracing)[0].generations[0].prompt == "repeated"


def test_a_write_that_was_held_up_while_its_text_was_pruned_is_made_again(
    prune, tracing, monkeypatch
):
    doomed, append = [say("doomed", "repeated")], OpenSegment.append

    def held_up(segment, data, written):
        if doomed:
            prune("--trace", doomed.pop())
        append(segment, data, written)

    with region("later"), generation(prompt="repeated"):
        monkeypatch.setattr(OpenSegment, "append", held_up)
    [call] = sgl_otel.search("later", tracing)[0].generations
    assert (call.prompt, call.incomplete) == ("repeated", None)


def test_a_writer_loses_nothing_while_traces_are_pruned(prune, tracing):
    doomed, written, stop = [say("doomed", "private") for _ in range(4)], [], threading.Event()

    def write():
        while not stop.wait(0.001):
            written.append(say("kept", "x" * 500))

    writer = threading.Thread(target=write)
    writer.start()
    try:
        for trace_id in doomed:
            prune("--trace", trace_id)
    finally:
        stop.set(), writer.join()
    assert names(tracing) == ["kept"] * len(written)
    assert not holds(tracing, "private")


def test_a_trace_that_is_still_open_is_a_finding(prune, tracing):
    with region("open") as span:
        say("ended", "private")
        assert "Still open" in prune("--trace", span.trace_id, status=1)["remaining"][0]
        assert not holds(tracing, "private")
    assert prune("--trace", span.trace_id)["spans"] == 1


@pytest.mark.slow
def test_what_a_dead_process_left_open_is_pruned(prune, tracing):
    source = """
        import os, sgl_otel
        sgl_otel.configure()
        with sgl_otel.region("R"), sgl_otel.generation(prompt="private"):
            os._exit(0)
    """
    script(source, env={"SGL_OTEL_DIR": tracing})
    assert prune("--trace", "last", "--dry-run")["spans"] == prune("--trace", "last")["spans"] == 2
    assert list((tracing / "journal").iterdir()) == []


def test_older_than_takes_whole_traces_that_ended_before_then(prune, tracing):
    long_ago = time.time_ns() - 10 * DAY_NS
    start_region("old", start_ns=long_ago).end(long_ago + 1)
    for name in ("ended now", "open"):
        span = start_region(name, start_ns=long_ago)
        start_span("early child", parent=span.context, start_ns=long_ago).end(long_ago + 1)
        if name != "open":
            span.end()
    dumps = [write_dump(tracing / "dumps", days, [None], days_old=days) for days in (1, 10)]
    done = prune("--older-than", "7d")
    span.end()
    assert (done["traces"], done["spans"]) == (1, 1)
    assert names(tracing) == ["ended now", "open"]
    assert [path.exists() for path in dumps] == [True, False]


def test_a_shared_dump_loses_only_that_traces_rows(prune, tracing):
    doomed, other = say("doomed"), say("other")
    own = write_dump(tracing / "dumps", 0, [doomed, None])
    shared = write_dump(tracing / "dumps", 1, [doomed, other, None])
    undivided = write_dump(tracing / "dumps", 2, [doomed, other], rows_known=False)
    unrelated = write_dump(tracing / "dumps", 3, [other])
    done = prune("--trace", doomed)

    assert (done["dumps"], done["dumps_rewritten"]) == (2, 1)
    assert [path.exists() for path in (own, undivided, unrelated)] == [False, False, True]
    assert not holds(tracing, doomed)
    left = load_dump(shared, "np")
    assert left["hidden"][:, 0].tolist() == [1, 1, 2, 2]
    assert left.info.token_ids == (102, 103, 104, 105)
    assert [tap.key for tap in left.info.skipped] == ["weight"]
    assert load_dump(shared, "np", request=other)["hidden"][:, 0].tolist() == [1, 1]


def test_linked_dumps_elsewhere_are_deleted_or_reported(prune, tracing, tmp_path):
    with region("R") as span:
        local = write_dump(tmp_path / "elsewhere", 0, [span.trace_id])
        foreign = write_dump(tmp_path / "elsewhere", 1, ["f" * 32])
        for uri in (local.as_uri(), foreign.as_uri(), "s3://bucket/run/step-0.safetensors"):
            start_span("graph.step", {"sgl.dump.uri": uri}).end()
    done = prune("--trace", span.trace_id, status=1)
    assert (local.exists(), foreign.exists()) == (False, True)
    assert "1 dump in s3://bucket/run" in done["remaining"][0]


def test_pruning_a_copy_leaves_the_original_alone(prune, tracing, tmp_path):
    with region("R") as span:
        dump = write_dump(tracing / "dumps", 0, [span.trace_id])
        span.set_attribute("sgl.dump.uri", dump.as_uri())
    sgl_otel.shutdown()
    original = files(tracing)
    copy = shutil.copytree(tracing, tmp_path / "copy")
    assert prune("--trace", "last", source=copy)["dumps"] == 1
    assert files(tracing) == original


@pytest.mark.parametrize(
    ("arguments", "source", "message"),
    [
        (["--older-than", "7"], None, "has no unit"),
        (["--older-than", "a week"], None, "--older-than must be a duration"),
        (["--trace", "f" * 32], None, "no trace"),
        ([], None, "say what to delete"),
        (["--text", ""], None, "--text is empty"),
        (["--attribute", "user.id!="], None, "has no value"),
        (["--region", " "], None, "--region is empty"),
        (["--region", "R", "--limit", "1"], None, "no --limit"),
        (["--trace", "last", "--region", "R"], None, "cannot be combined"),
        (["--trace", ""], None, "is not a trace id"),
        (["--trace", "last"], __file__, "works on a data folder"),
    ],
)
def test_bad_input_deletes_nothing(prune, tracing, arguments, source, message):
    say("R")
    assert message in prune(*arguments, status=2, source=source or tracing)
    assert names(tracing) == ["R"]


@pytest.mark.slow
def test_every_kind_of_tap_survives_the_removal_of_a_request(tracing, tmp_path):
    import torch

    from sgl_otel.dumps.subset import subset
    from tests.support.dumps import record_run

    packed = torch.arange(12, dtype=torch.uint8).reshape(3, 4)
    taps = {
        "grid": torch.randn(1, 3, 5),
        "fp8": torch.randn(3, 4).to(torch.float8_e4m3fn),
        "fp4": packed.view(torch.float4_e2m1fn_x2),
        "ids": torch.arange(3),
    }
    (path,) = record_run(tmp_path, [taps], rows=3, request_ids=["a", "b", "c"]).rglob("step-*")
    before = load_dump(path, "np", request="c")
    path.write_bytes(subset(str(path), lambda request: request.id != "b"))
    after = load_dump(path, "np", request="c")
    assert {key: after[key].tobytes() for key in taps} == {
        k: v.tobytes() for k, v in before.items()
    }
    assert [request.id for request in after.info.requests] == ["a", "c"]
