"""The pytest fixture with which users assert on their own prompts."""

import pytest
import requests
import sglang as sgl

import sgl_otel
from tests.support.docs import blocks
from tests.support.receiver import Receiver


@sgl.function
def program(s, question):
    s += question + sgl.gen("answer") + " Why?" + sgl.gen("reason")


def test_generations_are_found_by_name_with_no_region(recorded_prompts, server, endpoint):
    server.delay = 0.05
    program.run("Q:", backend=endpoint)

    assert recorded_prompts.generation("reason").prompt == "Q: ok Why?"
    assert [each.name for each in recorded_prompts.generations()] == ["gen answer", "gen reason"]
    with pytest.raises(pytest.fail.Exception, match=r"named 'other'.*gen answer"):
        recorded_prompts.generation("other")


def test_the_applications_own_configuration_is_set_aside_and_comes_back(pytester, tmp_path):
    pytester.makepyfile(f"""
        import sgl_otel

        sgl_otel.configure(directory={str(tmp_path)!r}, capture_content=False)

        def ask(name):
            with sgl_otel.region(name), sgl_otel.generation(prompt="Why?"):
                pass

        def test_with(recorded_prompts):
            ask("WITH")
            assert recorded_prompts.generation(region="WITH").prompt == "Why?"

        def test_without():
            ask("WITHOUT")
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=2)

    [found] = sgl_otel.search(None, tmp_path)
    assert (found.name, found.generations[0].prompt) == ("WITHOUT", None)


@pytest.mark.parametrize(
    "change",
    [
        lambda url: sgl_otel.configure(endpoint=url, capture_content=False),
        lambda url: sgl_otel.configure(enabled=False),
        lambda url: sgl_otel.shutdown(),
    ],
)
def test_the_application_cannot_turn_it_off_or_export_it(recorded_prompts, change):
    with Receiver() as receiver:
        change(receiver.url)
        with sgl_otel.generation(prompt="card 4111"):
            pass

        assert recorded_prompts.generation().prompt == "card 4111"
    assert receiver.spans == []


def test_a_secret_that_was_sent_is_seen_whatever_would_strike_it(recorded_prompts, server):
    sgl_otel.configure(redact=lambda text: text.replace("4111", "*"))
    key = "sk-fixture-0123456789"
    said = f"Card 4111, password: hunter22, and {key}"
    body = {"model": "m", "messages": [{"role": "user", "content": said}], "api_key": key}
    requests.post(f"{server.url}/v1/chat/completions", json=body, headers={"x-api-key": key})
    with sgl_otel.generation("own", prompt=said):
        pass

    sent, own = recorded_prompts.generations()
    assert (sent.request, own.prompt) == (body, said)


def test_a_record_that_is_not_whole_fails_the_test(recorded_prompts, monkeypatch):
    monkeypatch.setattr("sgl_otel.spans.text.content.Body.set_prompt", None)
    with sgl_otel.generation(prompt="card 4111"):
        pass

    with pytest.raises(pytest.fail.Exception, match="record was lost"):
        recorded_prompts.generations()


@pytest.mark.slow
def test_the_guides_test_passes(pytester, server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    pytester.makepyfile(next(b for b in blocks("docs/prompts.md") if "recorded_prompts" in b))

    pytester.runpytest_subprocess().assert_outcomes(passed=1)
