"""A backlog goes only to the tenant that it was recorded for."""

import pytest

import sgl_otel
from sgl_otel.cli import main
from sgl_otel.exporters import outbox
from tests.support.receiver import Receiver

HEADERS = "OTEL_EXPORTER_OTLP_HEADERS"


@pytest.fixture
def receiver():
    with Receiver() as running:
        yield running


@pytest.fixture
def switch(receiver, tmp_path, monkeypatch):
    """Leaves a backlog under the first headers, runs under the second, and says what arrived."""
    monkeypatch.setenv("SGL_OTEL_DIR", str(tmp_path))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)

    def run(first, second):
        monkeypatch.setenv(HEADERS, first)
        with monkeypatch.context() as outage:
            outage.setattr(outbox.Outbox, "_new_shipper", lambda self: None)
            sgl_otel.configure()
            sgl_otel.region("backlog").end()
        monkeypatch.setenv(HEADERS, second)
        sgl_otel.configure()
        sgl_otel.region("new").end()
        assert sgl_otel.flush(30).pending == 0
        sgl_otel.shutdown()
        return receiver.names()

    return run


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("x-scope-orgid=A", "x-scope-orgid=B"),
        ("x-scope-orgid=A", ""),
        ("", "x-tenant=B"),
        ("authorization=Bearer%20one", "authorization=Bearer%20two"),
        ("x-honeycomb-team=one", "x-honeycomb-team=two"),
    ],
)
def test_other_headers_get_no_backlog_and_a_warning_says_so(switch, first, second, caplog):
    assert switch(first, second) == ["new"]
    assert "sgl-otel push" in caplog.text


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("a=1,b=2", " B=2, a=1"),
        ("x-scope-orgid=A,authorization=old", "X-Scope-OrgID=A,authorization=new"),
    ],
)
def test_the_same_tenant_gets_its_backlog(switch, first, second, caplog):
    assert (switch(first, second), caplog.text) == (["backlog", "new"], "")


def test_push_sends_what_a_rotated_key_held_back(switch, receiver, tmp_path):
    switch("api-key=old-secret", "api-key=new-secret")
    assert main(["push"]) == 0
    assert receiver.names() == ["backlog", "new"]
    assert not any(b"-secret" in path.read_bytes() for path in tmp_path.glob("journal/*"))


def test_push_sends_to_another_named_tenant_only_when_told_to(switch, receiver, capsys):
    switch("x-scope-orgid=A", "x-scope-orgid=B")
    main(["push", "--all"])
    assert "1 spans were recorded for another tenant" in capsys.readouterr().err
    assert receiver.names() == ["new"]
    main(["push", "--any-tenant"])
    assert receiver.names() == ["backlog", "new"]
