"""`sgl-otel grammar check`."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from sgl_otel.cli import main
from tests.support.grammars import object_of

FILES = {
    "fine.json": json.dumps(object_of(name={"type": "string"})),
    "loose.json": json.dumps(object_of(**{"\x1b[2J[red]": {"uniqueItems": True}})),
    "broken.json": '{"type": "object",}',
}


@pytest.fixture
def check(tmp_path, monkeypatch, by_byte, capsys):
    by_byte.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "schemas").mkdir()
    for name, text in FILES.items():
        (tmp_path / "schemas" / name).write_text(text)
    monkeypatch.chdir(tmp_path / "schemas")

    def run(*arguments):
        named = () if "--tokenizer" in arguments else ("--tokenizer", "../tokenizer")
        status = main(["grammar", "check", *named, *arguments])
        return status, *capsys.readouterr()

    return run


def test_a_clean_schema_passes_and_warms_the_cache(check, forget):
    status, printed, _ = check("fine.json")
    assert status == 0
    assert all(word in printed for word in ("llguidance", " ms", "cache miss", "1 ok"))
    forget()
    assert "cache disk" in check("fine.json")[1]


def test_findings_exit_1_and_stop_no_other_file(check):
    status, printed, _ = check(".")
    assert status == 1
    assert "not enforced: uniqueItems at /properties/\\x1b[2J[red]" in printed
    assert "line 1 column" in printed
    assert printed.endswith("1 ok, 1 relaxed, 1 failed\n")


def test_json_gives_a_record_for_each_file(check):
    status, printed, _ = check("loose.json", "broken.json", "--json")
    loose, broken = json.loads(printed)
    assert (status, loose["status"], loose["engine"]) == (1, "relaxed", "llguidance")
    assert loose["unenforced"][-1]["keyword"] == "uniqueItems"
    assert (broken["status"], broken["error"]["kind"]) == ("failed", "invalid")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gone.json"], "cannot read gone.json"),
        (["fine.json", "--timeout", "0"], "--timeout"),
        (["fine.json", "--tokenizer", "."], "cannot load the tokenizer"),
    ],
)
def test_bad_usage_gets_one_line_and_exit_2(arguments, cause, check):
    status, printed, errors = check(*arguments)
    assert (status, printed, errors.count("\n")) == (2, "", 1)
    assert cause in errors


@pytest.mark.slow
def test_a_terminal_sees_progress_while_json_stays_clean(check):
    terminal, device = pty.openpty()
    arguments = ["grammar", "check", "-", "--tokenizer", "../tokenizer", "--json"]
    with subprocess.Popen(
        [sys.executable, "-m", "sgl_otel", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=device,
        env=os.environ | {"TERM": "xterm"},
    ) as process:
        os.close(device)
        process.stdin.write(FILES["fine.json"].encode())
        process.stdin.close()
        shown = b""
        with suppress(OSError):  # a closed terminal is an error, not an end of file
            while piece := os.read(terminal, 4096):
                shown += piece
        os.close(terminal)
        assert json.load(process.stdout)[0]["status"] == "ok"
    assert b"loading ../tokenizer" in shown
