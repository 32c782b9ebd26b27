"""The `playback` marker and `--record-calls`, in a user's own test suite."""

import re

import pytest

from tests.support.docs import blocks
from tests.support.recorded import everything_in
from tests.support.scripted import Failure, chat

pytestmark = pytest.mark.slow

SUITE = '''
import os, pytest, requests

SYSTEM = """You are a clerk. 
%s
"""

def post(path, **body):
    return requests.post(os.environ["URL"] + path, json={"model": "m", **body}).json()

@pytest.fixture
def vector():
    return post("/v1/embeddings", input="tea")["data"][0]["embedding"]

@pytest.mark.playback
def test_chat(vector):
    messages = [{"role": "system", "content": SYSTEM}]
    for question in ("First?", "Second?"):
        messages.append({"role": "user", "content": question})
        try:
            reply = post("/v1/chat/completions", messages=messages)
        except Exception:
            return
        messages.append(reply["choices"][0]["message"])
    assert (vector, messages[-1]["content"]) == ([0.5, 0.25], "Two.")
'''  # noqa: W291


@pytest.fixture
def run(pytester, server, monkeypatch):
    monkeypatch.setenv("URL", server.url)

    def run(*flags, rule="Be brief.", second=None):
        server.replies.clear()
        server.reply({"data": [{"embedding": [0.5, 0.25]}]}, chat("One."), second or chat("Two."))
        pytester.makepyfile(test_app=SUITE % rule)
        return pytester.runpytest_subprocess("-q", *flags)

    return run


def test_a_file_is_recorded_played_and_refreshed_but_never_by_a_failed_run(run, pytester, server):
    run().stdout.fnmatch_lines(["*test_chat.yaml does not exist*--record-calls*"])
    assert server.requests == []
    run("--record-calls").stdout.fnmatch_lines(["recorded 3 calls in *", "1 passed*"])
    run().assert_outcomes(passed=1)

    text = (pytester.path / "recordings/test_app/test_chat.yaml").read_text()
    assert [line.strip() for line in text.splitlines()].count("Be brief.") == 1
    assert len(server.requests) == 3

    changed = run(rule="Be thorough.")  # The test catches the error, and must fail all the same.
    changed.assert_outcomes(failed=1)
    changed.stdout.re_match_lines([r"E? +- +Be brief\.", r"E? +\+ +Be thorough\."])

    run("--record-calls", rule="Be thorough.")
    run("--record-calls", second=Failure(500, "down")).stdout.fnmatch_lines(["did not write *"])
    run(rule="Be thorough.").assert_outcomes(passed=1)


def test_a_file_is_struck_and_redacted_and_a_changed_reply_is_warned_of(
    pytester, server, monkeypatch
):
    pytester.makepyfile(
        test_app=f"""
        import os, pytest, requests, sgl_otel

        @pytest.fixture
        def app():
            sgl_otel.configure(redact=lambda text: text.replace("Ann", "*"))
            yield
            sgl_otel.configure(enabled=False)

        @pytest.mark.playback
        def test_chat(app):
            for said in ("I am Ann.", "password: hunter22, or " + os.environ["KEY"]):
                body = dict(model="m", messages=[dict(role="user", content=said)])
                url, key = "{server.url}/v1/chat/completions", os.environ["KEY"]
                assert requests.post(url, json=body, headers=dict(authorization=key)).ok
    """
    )
    monkeypatch.setenv("KEY", "sk-marker-0123456789")
    server.reply(chat("Hello."), chat("Ann's password: hunter22, or sk-marker-0123456789"))
    said = pytester.runpytest_subprocess("--record-calls", "-n1").stdout.str()

    assert re.findall(r"the reply of call (\d) will not be played as it came", said) == ["2"]
    text = (pytester.path / "recordings/test_app/test_chat.yaml").read_text()
    assert ("I am *." in text, "Ann" in text, "hunter22" in text) == (True, False, False)
    assert "sk-marker" not in everything_in(pytester.path)  # The test's data folder was there too.
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
    assert len(server.requests) == 2


def test_the_guides_test_passes(pytester, server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    server.reply(chat("Paris."))
    pytester.makepyfile(next(b for b in blocks("docs/playback.md") if "mark.playback" in b))
    pytester.runpytest_subprocess("--record-calls").assert_outcomes(passed=1)

    monkeypatch.delenv("OPENAI_API_KEY")
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
    assert len(server.requests) == 1
