"""`redact` sees every text whole and decoded."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sgl_otel
from sgl_otel.spans.text.redaction import Redactor
from tests.support.secrets import SECRET, is_revealed, spellings, strike

FORMS = {
    "document": '{{"who": "{}", "n": [1]}}',
    "key": '{{"{}": 1}}',
    "cut short": '{{"who": "{}',
    "in prose": 'A 5" nail. Call f({{"who": "{}"}}) now',
    "in a fence": '```json\n["{}"]\n```',
    "no quotes": "{}",
}


@settings(max_examples=60)
@given(data=st.data(), form=st.sampled_from(sorted(FORMS)), levels=st.integers(1, 3))
def test_no_spelling_at_any_depth_hides_a_secret(data, form, levels):
    text = SECRET
    for _ in range(levels):
        text = FORMS[form].format(data.draw(spellings(text)))
    struck = Redactor(strike)(text)
    assert is_revealed(text)
    assert not is_revealed(struck)
    if form == "document":
        for _ in range(levels):
            struck = json.loads(struck)["who"]
        assert struck == "***"


@given(st.text('\\"u0{[nx41 \n'))
def test_text_with_nothing_to_strike_keeps_its_spelling(text):
    assert Redactor(strike)(text) == text


@pytest.mark.parametrize(
    ("redact", "text", "expected"),
    [
        (lambda t: t.replace("Al", "*"), r'print("Al\n") C:\dir\new', r'print("*\n") C:\dir\new'),
        (lambda t: t.replace(r"CORP\tom", "*"), r"log in as CORP\tom", "log in as *"),
        (lambda t: re.sub(r"\w+@\w+", "*", t), r'{"to": "zo\u00eb@host"}', '{"to": "*"}'),
        (lambda t: {"Al": "*"}.get(t, t), '{"to": "Al", "n": 1}', '{"to": "*", "n": 1}'),
        (lambda t: re.sub(r'(?<="pin": )\d+', "0", t), '{"pin": 1234}', '{"pin": 0}'),
        (lambda t: re.sub(r'(?<="ñ": )\d+', "0", t), r'{"\u00f1": 1234}', '{"ñ": 0}'),
        (lambda t: t.replace("@", "@@"), r"\frac me@host", r"\frac me@@host"),
        (strike, repr({"error": SECRET}), "{'error': '***'}"),
        (strike, repr(SECRET.encode()), "b'***'"),
    ],
)
def test_callbacks_of_each_style_find_their_text(redact, text, expected):
    assert Redactor(redact)(text) == expected


def test_escapes_nested_past_the_limit_are_withheld_and_counted(tmp_path):
    sgl_otel.configure(directory=tmp_path, redact=strike)
    sgl_otel.region("R", {"text": "\\" + "u005c" * 5_000}).end()
    assert "withheld" in sgl_otel.search("R", tmp_path)[0].attributes["text"]
    assert sgl_otel.flush().dropped == 1


def test_a_role_or_part_type_of_the_users_own_is_redacted(tmp_path):
    sgl_otel.configure(directory=tmp_path, redact=lambda text: text.replace("alice", "*"))
    prompt = [{"role": "alice", "content": [{"type": "alice"}]}]
    with sgl_otel.region("R"), sgl_otel.generation(prompt=prompt):
        pass
    (call,) = sgl_otel.search("R", tmp_path)[0].generations
    assert call.prompt == [{"role": "*", "content": [{"type": "*"}]}]
