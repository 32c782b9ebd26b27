"""What counts as a credential in text, and what must be left as it is."""

import base64
import json
from random import Random
from urllib.parse import quote

import pytest

import sgl_otel
from sgl_otel.spans.text import credentials, secrets

# KEY stands for a fresh random key, which nothing has remembered.
STRUCK = [
    "429 for url: https://host/v1/models/m:generateContent?alt=sse&key=KEY",
    "Max retries exceeded with url: /v1/chat/completions?key=KEY (Caused by ...)",
    "postgres://me:KEY@db:5432/app and https://KEY@github.com/a/b",
    "https://b.s3.amazonaws.com/o?X-Amz-Credential=KEY&X-Amz-Signature=KEY&X-Amz-Expires=60",
    "https://a.blob.core.windows.net/c?sv=2024&sig=KEY",
    "https://app/callback#access_token=KEY&state=1",
    "curl -H 'Authorization: Bearer KEY' -H \"x-api-key: KEY\"",
    "Authorization: Basic KEY\r\nCookie: KEY\r\n",
    "export OPENAI_API_KEY=KEY\nGITHUB_TOKEN=KEY",
    "Server=db;Password=KEY;",
    "Server=db;Pwd=KEY;",
    "Your API key: KEY and **Password:** KEY",
    'api_key: str = "KEY"',
    "password: |\n  KEY\nuser: ann",
    "mysql --password KEY db; curl -s -u bob:KEY https://host",
    "<user>ann</user><password>KEY</password>",
    "Client(api_key='KEY', timeout=5)",
    "{'x-api-key': b'KEY', 'accept': 'text/html'}",
    'os.environ["HF_TOKEN"] = "KEY"',
    'cut short: {"user": "ann", "password": "KEY',
    'said: "{\\"api_key\\": \\"KEY\\", \\"n\\": 1}"',
    '{"fallbacks": [{"model": "b", "api_key": "KEY"}], "max_tokens": 5}',
    '{"arguments": "{\\"clientSecret\\": \\"KEY\\"}"}',
    '{"type": "mcp", "headers": {"x-anything": "KEY"}}',
    '{"extra_headers": {"x-portkey-virtual-key": "KEY", "accept": "application/json"}}',
    '{"api_keys": {"openai": "KEY"}, "token": "KEY"}',
    '{"env": [{"name": "DB_PASSWORD", "value": "KEY"}]}',
    '{"domain_secrets": [{"domain": "api.example.org", "name": "A", "value": "KEY"}]}',
]
KEPT = [
    "Pass --password to set it, or --token $TOKEN1. See http://localhost:8080/users/ann@host.",
    '{"password": "Password must be 8 characters"}',
    "Password: must have 8 characters. The key: patience. A secret: nobody knows.",
    "The bearer responsibilities are listed at https://example.org/a?page=2&key=title#top",
    'password = input("Password: ") or getpass("Again: ")',
    'print("api_key=" + key + "!")\napi_key = os.environ["K2"]\ntoken = self.oauth2_token',
    "def login(user: str, password: str, api_key=None): sorted(x, key=len)",
    'get(url, headers={"Authorization": "Bearer " + key, "x-api-key": f"{key}"})',
    'if password == "x": return {"password": password}',
    "git@github.com:a/b.git, ssh://git@github.com/a/b and https://medium.com/@ann",
    '{"max_tokens": 100000, "prompt_cache_key": "user-1234567890", "key": "user_settings_v2"}',
    '{"eos_token": "<|im_end|>", "next_page_token": "abc123def456ghi789", "token": "ETH"}',
    '{"top": [{"token": "latesAutoresizingMaskIntoConstraints"}, {"token": "token_id:128009"}]}',
    '{"type": "thinking", "signature": "EqQBCgIYAhIM1gbcDa9GJwZA2b3h"}',
    '{"properties": {"password": {"type": "string", "minLength": 8, "description": "Not empty"},'
    ' "api_key": {"$ref": "#/$defs/Key"}}, "required": ["password", "api_key"]}',
    '{"password": "string", "new_password": "The new password", "api_key": "<your key>"}',
    '{"has_password": true, "secret": null, "credentials": "MD, PhD", "cookie": "oatmeal"}',
    '{"headers": {"content-type": "application/json", "x-request-id": "req_0123456789abcdef"}}',
]


_keys = Random(0)


def fresh():
    return f"k{_keys.getrandbits(128):032x}"


@pytest.mark.parametrize("text", STRUCK)
def test_a_credential_is_struck_and_nothing_around_it(text):
    expected = text.replace("KEY", "[withheld]").replace("API_[withheld]", "API_KEY")
    planted = expected.replace("[withheld]", fresh())

    assert secrets.strike(planted) == expected
    assert secrets.strike(expected) == expected
    in_json = json.dumps({"content": expected.replace("[withheld]", fresh())}).encode()
    assert json.loads(secrets.strike_json(in_json)) == {"content": expected}


@pytest.mark.parametrize("text", KEPT)
def test_ordinary_text_and_schemas_are_left_alone(text):
    assert secrets.strike(text) is text
    in_json = json.dumps([text]).encode()
    assert secrets.strike_json(in_json) is in_json


def test_a_short_password_is_struck_by_its_name_and_the_json_stays_valid():
    given = {"password": 'a"b\\', "pin_secret": 123456, "url": "redis://:pw@host", "n": 1}
    expected = {"password": "[withheld]", "pin_secret": "[withheld]", "n": 1}
    expected["url"] = "redis://:[withheld]@host"

    assert json.loads(secrets.strike(json.dumps(given).replace("/", "\\/"))) == expected


def test_what_was_sent_as_a_credential_is_struck_in_any_spelling():
    bearer, google, session, password, cookie = (fresh() for _ in range(5))
    query, key_id = f"{fresh()}+/==", fresh().upper()
    credentials.remember_request(
        f"https://host/v1?key={quote(query, safe='')}",
        [
            (b"Authorization", f"Bearer {bearer}\n".encode()),
            ("x-goog-api-key", google),
            ("X-Amz-Security-Token", session),
            ("Authorization", f"AWS4-HMAC-SHA256 Credential={key_id}/1/us/bedrock, Signature=1"),
            ("Proxy-Authorization", "Basic " + base64.b64encode(f"a:{password}".encode()).decode()),
            ("Cookie", f"theme=dark; sid={cookie}"),
            ("Idempotency-Key", "stainless-python-retry-1"),
            ("x-portkey-model", "stainless-python-retry-1"),
            ("X-Auth-User", "stainless-python-retry-1"),
        ],
    )

    for sent in (bearer, google, session, password, cookie, query, quote(query), key_id):
        assert secrets.strike(f"no {sent}!") == "no [withheld]!"
    assert secrets.strike("stainless-python-retry-1") == "stainless-python-retry-1"


def test_a_key_that_is_an_ordinary_word_is_struck_only_from_errors():
    secrets.remember("anything")

    assert secrets.strike("Is there anything else?") == "Is there anything else?"
    assert secrets.strike_error("Wrong key: anything") == "Wrong key: [withheld]"


def test_a_password_with_a_slash_is_struck_from_a_url():
    assert secrets.strike(f"postgres://bob:a/{fresh()}@db/x") == "postgres://bob:[withheld]@db/x"


def test_a_text_that_was_harmless_is_struck_once_its_key_has_been_sent(tracing):
    key = fresh()
    for _ in range(2):
        for prompt in (f"it is {key}", [{"role": "user", "content": f"it is {key}"}]):
            with sgl_otel.region("R"), sgl_otel.generation(prompt=prompt):
                pass
        secrets.remember(key)

    prompts = [found.generations[0].prompt for found in sgl_otel.search("R", limit=2)]
    assert prompts == [[{"role": "user", "content": "it is [withheld]"}], "it is [withheld]"]


def test_a_key_in_the_environment_is_struck_before_it_was_ever_sent(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := fresh())
    sgl_otel.configure(directory=tmp_path)
    sgl_otel.region("R", {"note": f"it is {key}"}).end()
    assert sgl_otel.search("R", tmp_path)[0].attributes["note"] == "it is [withheld]"
