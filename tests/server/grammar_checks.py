"""What holds for each grammar backend. A server has only one, so each suite inherits these."""

import json

import pytest

from tests.server.reading import ancestors, find, named, only
from tests.support.sglang_server import MODEL

BAD_SCHEMA = {"type": "object", "properties": {"a": {"$ref": "#/$defs/missing"}}, "required": ["a"]}


class GrammarChecks:
    engine: str

    def test_a_schema_is_compiled_once_and_then_cached(self, server, name):
        schema = json.dumps({"enum": [name]})
        for region in (name, f"{name}-again"):
            assert server.generate("Say", headers={"x-sgl-region": region}, json_schema=schema).ok
        region = find(name, server.data, compiles=1)
        first = only(region, "grammar.compile")
        again = only(find(f"{name}-again", server.data, compiles=1), "grammar.compile")

        assert ancestors(region, first) == ["sglang.request", name]
        for span, cache in ((first, "miss"), (again, "memory")):
            assert span.status == "ok"
            assert span.attributes["sgl.grammar.engine"] == self.engine
            assert span.attributes["sgl.grammar.cache"] == cache
        waited = first.attributes["sgl.grammar.wait.duration_ms"]
        compiled = first.attributes["sgl.grammar.compile.duration_ms"]
        assert min(waited, compiled) > 0
        assert waited + compiled <= first.duration * 1000
        assert again.attributes["sgl.grammar.compile.duration_ms"] == 0

    @pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
    def test_response_format_is_covered(self, server, name, path):
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [name]}}}
        body = {"model": MODEL, "max_tokens": 2, "response_format": form}
        body |= (
            {"messages": [{"role": "user", "content": "Say"}]}
            if "chat" in path
            else {"prompt": "Say"}
        )
        assert server.post(path, body, headers={"x-sgl-region": name}).ok
        span = only(find(name, server.data, compiles=1), "grammar.compile")
        assert span.attributes["sgl.server.grammar.kind"] == "json_schema"
        assert span.attributes["sgl.grammar.cache"] == "miss"

    def test_a_regex_is_covered(self, server, name):
        assert server.generate("Say", headers={"x-sgl-region": name}, regex="yes|no").ok
        span = only(find(name, server.data, compiles=1), "grammar.compile")
        assert span.attributes["sgl.server.grammar.kind"] == "regex"

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize("schema", [json.dumps(BAD_SCHEMA), '{"type": '])
    def test_a_bad_schema_fails_its_own_request_and_the_server_lives(
        self, server, name, schema, stream
    ):
        long = {"fields": {"stream": True}, "max_new_tokens": 8, "ignore_eos": True}
        with server.generate("Once", headers={"x-sgl-region": f"{name}-good"}, **long) as good:
            options = {"headers": {"x-sgl-region": name}, "fields": {"stream": stream}}
            bad = server.generate("Say", json_schema=schema, **options)
            assert "Failed to compile json grammar" in bad.text
            assert good.text.endswith("[DONE]\n\n")

        region = find(name, server.data, compiles=1)
        compile_, request = only(region, "grammar.compile"), only(region, "sglang.request")
        assert (region.status, request.status, compile_.status) == ("error",) * 3
        assert compile_.attributes["error.type"] == "invalid"
        assert compile_.error == request.error
        assert json.dumps(compile_.error, ensure_ascii=False)[1:-1] in bad.text
        assert named(region, "graph.step") == []
        assert find(f"{name}-good", server.data).status == "ok"
        assert server.generate("Still there?").ok

    def test_the_request_says_whether_its_output_is_valid(self, server, name):
        schemas = {"whole": {"const": 7}, "cut": {"const": "a classified answer of many tokens"}}
        for key, schema in schemas.items():
            headers = {"x-sgl-region": f"{name}-{key}"}
            server.generate("Say", headers=headers, json_schema=json.dumps(schema))
        whole, cut = (
            only(find(f"{name}-{key}", server.data), "sglang.request").attributes for key in schemas
        )
        assert (whole["sgl.output.valid"], whole["sgl.grammar.unenforced.count"]) == (True, 0)
        assert (cut["sgl.output.valid"], cut["sgl.output.invalid.cause"]) == (False, "token_limit")
