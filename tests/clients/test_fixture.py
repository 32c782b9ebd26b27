"""The pytest fixture with which users assert on their own prompts."""

import pytest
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


def test_the_applications_redact_applies_whenever_it_is_set(recorded_prompts):
    for redact in (None, str.upper):
        sgl_otel.configure(redact=redact)
        with sgl_otel.generation(prompt="why"):
            pass

    assert [each.prompt for each in recorded_prompts.generations()] == ["why", "WHY"]


@pytest.mark.slow
def test_the_guides_test_passes(pytester, server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    pytester.makepyfile(next(b for b in blocks("docs/prompts.md") if "recorded_prompts" in b))

    pytester.runpytest_subprocess().assert_outcomes(passed=1)
