import json
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest
import trustme
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

import sgl_otel
from sgl_otel.cli import main
from sgl_otel.journal.cursors import Cursor
from tests.support.programs import cli, script
from tests.support.receiver import Answer, Receiver
from tests.support.waiting import eventually

both_protocols = pytest.mark.parametrize("protocol", ["http", "grpc"])


@pytest.fixture
def send_to(tmp_path, monkeypatch):
    def configure(receiver, **variables):
        for name, value in {**receiver.environment, **variables}.items():
            monkeypatch.setenv(name, str(value))
        sgl_otel.configure(directory=tmp_path)

    return configure


def record(*names, text=""):
    for name in names:
        with sgl_otel.region(name, {"text": text}):
            pass


def counts(timeout=30):
    result = sgl_otel.flush(timeout=timeout)
    return result.sent, result.pending, result.dropped


def numbered(count):
    return [f"R{number:03}" for number in range(count)]


@both_protocols
def test_a_size_rejection_splits_the_batch(protocol, send_to):
    def small_only(spans, size):
        return Answer(413, b"message larger than max") if size > 30_000 else None

    with Receiver(protocol, small_only) as receiver:
        send_to(receiver)
        record(*numbered(100), text="x" * 5_000)
        assert counts() == (100, 0, 0)
    assert receiver.names() == numbered(100)


@both_protocols
@pytest.mark.parametrize("status", [400, 401, 403, 404, 409, 412, 413, 500, 501])
def test_one_bad_span_does_not_block_the_rest(protocol, status, send_to, caplog):
    def refuse_poison(spans, size):
        return Answer(status, b"too large") if any(s.name == "poison" for s in spans) else None

    with Receiver(protocol, refuse_poison) as receiver:
        send_to(receiver)
        record("poison", *numbered(10), "poison", "last")
        assert counts() == (11, 0, 2)
    assert receiver.names() == [*numbered(10), "last"]
    assert "which the journal still has" in caplog.text


@pytest.mark.parametrize(
    "refusal",
    [
        Answer(412, b"trace too large"),
        Answer(500),
        Answer(200, b"<!doctype html>Blocked", {"Content-Type": "text/html"}),
    ],
)
def test_a_long_run_of_refused_spans_does_not_block_the_rest(refusal, send_to, tmp_path):
    def refuse_poison(spans, size):
        return refusal if any(span.name == "poison" for span in spans) else None

    with Receiver("http", refuse_poison) as receiver:
        send_to(receiver)
        record(*["poison"] * 50, *numbered(5))
        assert counts() == (5, 0, 50)
    assert receiver.names() == numbered(5)


@both_protocols
def test_a_wrong_key_does_not_have_the_batch_split(protocol, tracing):
    record(*numbered(40))
    sgl_otel.shutdown()
    with Receiver(protocol, lambda spans, size: Answer(401)) as receiver:
        done = cli("push", "--source", tracing, env=receiver.environment, check=False)
    assert (done.returncode, set(receiver.sizes)) == (2, {0, receiver.sizes[0]})
    assert "OTEL_EXPORTER_OTLP_HEADERS" in done.stderr


def test_a_receivers_warning_is_shown_once(send_to, caplog):
    def warn(spans, size):
        said = {"errorMessage": f"{size} bytes of attributes were cut"}
        return Answer(200, json.dumps({"partialSuccess": said}).encode())

    with Receiver("http", warn) as receiver:
        send_to(receiver)
        record("R")
        assert counts() == (1, 0, 0)
        record("a longer name")
        assert counts() == (2, 0, 0)
    assert caplog.text.count("bytes of attributes were cut") == 1


@pytest.mark.parametrize(
    ("user", "headers", "sent"),
    [("", "Authorization=Bearer%20mine", "Bearer mine"), ("a:b@", "", "Basic YTpi")],
)
def test_a_netrc_does_not_replace_the_configured_key(user, headers, sent, send_to, tmp_path):
    (netrc := tmp_path / "netrc").write_text("default login anonymous password made-up\n")
    with Receiver() as receiver:
        send_to(
            receiver,
            NETRC=netrc,
            OTEL_EXPORTER_OTLP_HEADERS=headers,
            OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url.replace("//", f"//{user}"),
        )
        record("R")
        assert counts() == (1, 0, 0)
    assert receiver.headers[0]["authorization"] == sent


@pytest.mark.slow
def test_a_bad_span_at_the_end_of_a_run_does_not_stay_pending_for_good(send_to):
    def break_on_poison(spans, size):
        return Answer(500) if any(span.name == "poison" for span in spans) else None

    with Receiver("http", break_on_poison) as receiver:
        send_to(receiver)
        record("first", "poison")
        send_to(receiver)
        record("next run")
        assert counts() == (1, 0, 1)


@both_protocols
@pytest.mark.parametrize("status", [400, 401, 500, 503])
@pytest.mark.slow
def test_a_receiver_that_refuses_everything_costs_no_span(protocol, status, send_to):
    with Receiver(protocol, lambda spans, size: Answer(status)) as receiver:
        send_to(receiver)
        record(*numbered(40))
        eventually(lambda: receiver.sizes, "nothing was sent")
        assert counts(timeout=0.5) == (0, 40, 0)
        receiver.script = lambda spans, size: None
        assert counts() == (40, 0, 0)
    assert len(receiver.spans) == 40


@pytest.mark.parametrize("refusals", [1, 8, 14])
@pytest.mark.parametrize("status", [400, 500])
def test_a_receiver_that_recovers_within_a_batch_costs_no_span(status, refusals, send_to):
    answers = [Answer(status)] * refusals
    with Receiver("http", lambda spans, size: answers.pop() if answers else None) as receiver:
        send_to(receiver)
        record(*numbered(8))
        assert counts() == (8, 0, 0)


@both_protocols
def test_partial_success_is_counted_and_quoted(protocol, send_to, caplog):
    def reject_first(spans, size):
        return Answer(body=b"over quota", rejected=1) if spans[0].name == "R000" else None

    with Receiver(protocol, reject_first) as receiver:
        send_to(receiver)
        record(*numbered(5))
        assert counts() == (4, 0, 1)
    assert "over quota" in caplog.text


@pytest.mark.slow
def test_a_web_page_is_not_taken_for_an_acknowledgement(send_to, caplog):
    page = Answer(200, b"<!doctype html><title>Jaeger UI</title>", {"Content-Type": "text/html"})
    with Receiver("http", lambda spans, size: page) as receiver:
        send_to(receiver)
        record("R")
        eventually(lambda: "answered with a web page" in caplog.text, "there was no warning")
        assert counts(timeout=0) == (0, 1, 0)
        receiver.script = lambda spans, size: None


@pytest.mark.parametrize(
    ("address", "protocol", "hint"),
    [
        ("query_url", "http/protobuf", "answered with a web page"),
        ("otlp_grpc", "http/protobuf", "4317 for gRPC"),
        ("otlp_http", "grpc", "4318 for HTTP"),
    ],
)
def test_the_wrong_port_of_a_real_jaeger_is_named(jaeger, tmp_path, address, protocol, hint):
    sgl_otel.configure(directory=tmp_path)
    record("R")
    done = cli(
        *("push", "--source", tmp_path, "--endpoint", getattr(jaeger, address)),
        env={"OTEL_EXPORTER_OTLP_PROTOCOL": protocol},
        check=False,
    )
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert hint in line


def retry_info(seconds):
    status = Status(code=8)
    status.details.add().Pack(RetryInfo(retry_delay={"seconds": seconds}))
    return {"grpc-status-details-bin": status.SerializeToString()}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["seconds", "date", "RetryInfo"])
def test_a_request_to_retry_later_is_obeyed(form, send_to):
    protocol, answer = {
        "seconds": ("http", Answer(429, headers={"Retry-After": 30})),
        "date": ("http", Answer(503, headers={"Retry-After": formatdate(time.time() + 30)})),
        "RetryInfo": ("grpc", Answer(413, b"rate limited", retry_info(30))),
    }[form]
    with Receiver(protocol, lambda spans, size: answer) as receiver:
        send_to(receiver)
        record("R")
        eventually(lambda: receiver.sizes, "nothing was sent")
        assert counts(timeout=1.5) == (0, 1, 0)
    assert len(receiver.sizes) == 1


@pytest.mark.parametrize(
    "body",
    [
        b'{"error":"invalid api key"}',
        b'{"errors":[{"message":"invalid api key"}]}',
        b'{"code":401,"msg":"invalid api key"}',
        b'{"success":false,"why":"invalid api key"}',
        b'{"status":"error","detail":"invalid api key"}',
        Status(code=16, message="invalid api key").SerializeToString(),
    ],
)
def test_an_error_in_a_200_keeps_the_spans_until_it_is_mended(body, send_to, caplog):
    answers = [Answer(200, body)]
    with Receiver("http", lambda spans, size: answers.pop() if answers else None) as receiver:
        send_to(receiver)
        record("R")
        assert counts() == (1, 0, 0)
    assert receiver.names() == ["R"]
    assert "invalid api key" in caplog.text


@pytest.mark.parametrize(
    ("body", "expected", "said"),
    [
        (b"{}", (1, 0, 0), ""),
        (b'{"partialSuccess":{}}', (1, 0, 0), ""),
        (b'{"partialSuccess":{"rejectedSpans":"9","errorMessage":"old"}}', (0, 0, 1), "rejected 1"),
        (b'{"status":"queued","error":null}', (1, 0, 0), "not an OTLP response"),
        (b"OK", (1, 0, 0), "not an OTLP response"),
        (b"0 errors", (1, 0, 0), "0 errors, which is not an OTLP response"),
    ],
)
def test_a_200_in_json_or_text_is_read(body, expected, said, send_to, caplog):
    with Receiver("http", lambda spans, size: Answer(200, body)) as receiver:
        send_to(receiver)
        record("R")
        assert counts() == expected
    assert said in caplog.text if said else not caplog.text


@both_protocols
@pytest.mark.parametrize("kind", ["events", "attributes"])
def test_a_span_past_the_receivers_limit_arrives_with_its_ends(protocol, kind, send_to, tmp_path):
    def small_only(spans, size):
        return Answer(413, b"message larger than max") if size > 50_000 else None

    with Receiver(protocol, small_only) as receiver:
        send_to(receiver)
        with sgl_otel.region("R") as span:
            for name in (f"item {number:020}" for number in range(4_000)):
                span.add_event(name) if kind == "events" else span.set_attribute(name, 1)
        sent, _, dropped = counts()
    (arrived,), (kept,) = receiver.spans, sgl_otel.search("R", tmp_path)
    assert (sent, getattr(arrived, f"dropped_{kind}_count")) == (1, dropped)
    assert len(getattr(arrived, kind)) + dropped == len(getattr(kept, kind)) >= 4_000
    assert f"item {3_999:020}" in str(getattr(arrived, kind)[-1])


@both_protocols
@pytest.mark.parametrize(("compression", "warnings"), [("none", 0), ("zstd", 1)])
def test_an_unknown_compression_is_ignored(protocol, compression, warnings, send_to, caplog):
    with Receiver(protocol) as receiver:
        send_to(receiver, OTEL_EXPORTER_OTLP_COMPRESSION=compression)
        record("R")
        assert counts() == (1, 0, 0)
    assert caplog.text.count("COMPRESSION") == warnings


@both_protocols
@pytest.mark.slow
def test_exit_does_not_wait_for_a_receiver_that_hangs(protocol, tmp_path):
    release = threading.Event()
    with Receiver(protocol, lambda spans, size: release.wait() and None) as receiver:
        environment = {**receiver.environment, "SGL_OTEL_DIR": tmp_path}
        done = script(
            "import sgl_otel; sgl_otel.configure(); sgl_otel.region('R').end()",
            env={**environment, "OTEL_EXPORTER_OTLP_TIMEOUT": 100_000},
        )
        release.set()
        assert "1 spans are pending" in done.stderr
        assert json.loads(cli("push", "--json", env=environment).stdout)["sent"] == 1


@both_protocols
def test_tls_headers_and_compression(protocol, send_to, tmp_path, caplog):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "server.pem")
    issued.private_key_pem.write_to_path(tmp_path / "server.key")
    with Receiver(protocol, tls=(tmp_path / "server.pem", tmp_path / "server.key")) as receiver:
        send_to(
            receiver,
            OTEL_EXPORTER_OTLP_CERTIFICATE=tmp_path / "ca.pem",
            OTEL_EXPORTER_OTLP_HEADERS='"authorization=Bearer%20s3cret,x-team=a"',
            OTEL_EXPORTER_OTLP_COMPRESSION="gzip",
        )
        record("R")
        assert counts() == (1, 0, 0)
    assert receiver.headers[0]["authorization"] == "Bearer s3cret"
    assert receiver.headers[0]["x-team"] == "a"
    assert "s3cret" not in caplog.text
    assert os.environ["OTEL_EXPORTER_OTLP_HEADERS"].startswith('"')
    assert not any(b"s3cret" in path.read_bytes() for path in tmp_path.glob("journal/*"))


@both_protocols
def test_a_client_certificate_is_presented(protocol, send_to, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(certificate := tmp_path / "both.pem")
    issued.private_key_pem.write_to_path(key := tmp_path / "both.key")
    with Receiver(protocol, tls=(certificate, key), client_authority=ca) as receiver:
        send_to(
            receiver,
            OTEL_EXPORTER_OTLP_CERTIFICATE=ca,
            OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE=certificate,
            OTEL_EXPORTER_OTLP_CLIENT_KEY=key,
        )
        record("R")
        assert counts() == (1, 0, 0)


@both_protocols
@pytest.mark.slow
def test_a_header_that_cannot_be_sent_is_not_quoted(protocol, send_to, caplog, capfd):
    with Receiver(protocol) as receiver:
        send_to(receiver, OTEL_EXPORTER_OTLP_HEADERS="authorization=s3cret%0Amore")
        record("R")
        eventually(lambda: caplog.text, "there was no warning")
        assert counts(timeout=0) == (0, 1, 0)
        sgl_otel.shutdown()
    assert "check OTEL_EXPORTER_OTLP_HEADERS" in caplog.text
    assert "s3cret" not in caplog.text + capfd.readouterr().err


@pytest.mark.slow
def test_spans_for_no_endpoint_or_another_leave_only_by_push(send_to, tmp_path):
    sgl_otel.configure(directory=tmp_path)
    record("for none")
    send_to(Receiver())  # It never starts.
    record("for another")
    with Receiver() as receiver:
        send_to(receiver)
        record("for this")
        assert counts() == (1, 0, 0)
        sgl_otel.shutdown()
        assert receiver.names() == ["for this"]

        def push(*options):
            return json.loads(cli("push", "--source", tmp_path, "--json", *options).stdout)["sent"]

        assert (push(), push(), push("--all")) == (2, 0, 3)
    assert receiver.names() == ["for another", "for none", "for this"]


@pytest.mark.slow
def test_the_next_run_sends_what_a_crashed_run_left(send_to, tmp_path):
    receiver = Receiver()
    script(
        """
        import os, sgl_otel
        sgl_otel.configure()
        sgl_otel.region("ended").end()
        with sgl_otel.region("open"):
            os._exit(0)
        """,
        env={**receiver.environment, "SGL_OTEL_DIR": tmp_path},
    )
    with receiver:
        send_to(receiver)
        assert counts() == (2, 0, 0)
    assert {span.name: span.status.code for span in receiver.spans} == {"ended": 0, "open": 2}


@pytest.mark.slow
def test_a_running_region_is_never_shipped_as_dead(send_to, tmp_path):
    with Receiver() as receiver:
        send_to(receiver)
        with sgl_otel.region("running"):
            assert counts() == (0, 0, 0)
            cli("push", "--source", tmp_path)
            sgl_otel.shutdown()
            cli("push", "--source", tmp_path)
            assert receiver.spans == []
        cli("push", "--source", tmp_path)
    assert [(span.name, span.status.code) for span in receiver.spans] == [("running", 0)]


@both_protocols
@pytest.mark.slow
def test_a_forked_child_can_flush(protocol, tmp_path):
    with Receiver(protocol) as receiver:
        done = script(
            """
            import os, sgl_otel
            sgl_otel.configure()
            sgl_otel.region("parent").end()
            sgl_otel.flush(30)
            if os.fork() == 0:
                sgl_otel.region("child").end()
                print(sgl_otel.flush(30).pending)
            else:
                print(os.wait()[1])
            """,
            env={**receiver.environment, "SGL_OTEL_DIR": tmp_path},
        )
    assert done.stdout.split() == ["0", "0"]
    assert sorted(span.name for span in receiver.spans) == ["child", "parent"]


def test_an_export_can_be_pushed(tracing, tmp_path):
    record("R", text="x" * 70_000)
    with Receiver() as receiver:
        assert main(["export", "last", "-o", str(tmp_path / "trace.zip")]) == 0
        assert (
            main(["push", "--source", str(tmp_path / "trace.zip"), "--endpoint", receiver.url]) == 0
        )
    (span,) = receiver.spans
    parts = [each.value.string_value for event in span.events for each in event.attributes]
    assert (span.name, "".join(part for part in parts if part[:2] == "xx")) == ("R", "x" * 70_000)


@pytest.mark.slow
def test_push_says_what_it_lacks(tmp_path):
    assert "give --endpoint" in cli("push", "--source", tmp_path, check=False).stderr
    done = cli("push", "--source", tmp_path, "--endpoint", Receiver().url, check=False)
    assert (done.returncode, "has no journal" in done.stderr) == (2, True)


def test_threads_that_start_the_journal_together_lose_no_later_span(tmp_path):
    """Each may start a segment. The one that stays in use must be a running writer's newest."""

    def first_span(barrier):
        barrier.wait()
        record("first")

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for attempt in range(100):
            folder, barrier = tmp_path / str(attempt), threading.Barrier(3)
            sgl_otel.configure(directory=folder)
            with ThreadPoolExecutor(3) as pool:
                list(pool.map(first_span, [barrier] * 3))
            record("second", "last")
            (lock,) = folder.glob("journal/*.open")
            files = sorted(folder.glob("journal/*.jsonl"))
            assert {file.name.partition(".")[0] for file in files} == {lock.stem}
            assert b'"last"' in files[-1].read_bytes()
    finally:
        sys.setswitchinterval(interval)


def test_a_forked_childs_shipper_starts_out_of_reach_of_signal_handlers(tmp_path):
    with Receiver() as receiver:
        done = script(
            """
            import os, threading, sgl_otel
            sgl_otel.configure(directory="parent")
            if child := os.fork():
                os._exit(os.waitpid(child, 0)[1])
            main, start, starters = threading.get_ident(), threading.Thread.start, []
            def note_starter(thread):
                starters.append(threading.get_ident() == main)
                start(thread)
            threading.Thread.start = note_starter
            sgl_otel.region("R").end()
            pending = sgl_otel.flush(30).pending
            while not starters:
                os.sched_yield()
            print(pending, starters, flush=True)
            os._exit(0)
            """,
            env=receiver.environment,
            cwd=tmp_path,
        )
    assert (done.stdout, receiver.names()) == ("0 [False]\n", ["R"])


def test_flush_returns_only_once_the_shipper_has_ended_its_turn(send_to, monkeypatch):
    move, has_returned = Cursor.move, threading.Event()

    def move_and_linger(cursor, offset):
        move(cursor, offset)
        time.sleep(0.05)
        has_returned.set()

    monkeypatch.setattr(Cursor, "move", move_and_linger)
    monkeypatch.setattr("sgl_otel.exporters.otlp.shipper._MAX_IDLE_WAIT_SECONDS", 30)
    with Receiver() as receiver:
        send_to(receiver)
        record("R")
        assert (counts(), has_returned.is_set()) == ((1, 0, 0), True)
