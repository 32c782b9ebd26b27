"""Requests and messages of every API read as the same thing, and nothing makes a reader raise."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sgl_otel import wire
from sgl_otel.wire import conventions, messages

ARGUMENTS = {"city": "Rome"}
FUNCTION = {"name": "f", "arguments": '{"city": "Rome"}'}
TURNS = {
    "openai": [
        {"role": "assistant", "reasoning": "Hm.", "content": "So."},
        {"role": "assistant", "tool_calls": [{"id": "c", "function": FUNCTION}]},
        {"role": "tool", "tool_call_id": "c", "content": "Sunny"},
    ],
    "responses": [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "So."}],
        },
        {"type": "function_call", "call_id": "c", **FUNCTION},
        {"type": "function_call_output", "call_id": "c", "output": "Sunny"},
    ],
    "anthropic": [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, "So."]},
        {"content": [{"type": "tool_use", "id": "c", "name": "f", "input": ARGUMENTS}]},
        {"content": [{"type": "tool_result", "tool_use_id": "c", "content": "Sunny"}]},
    ],
    "gemini": [
        {"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": "So."}]},
        {
            "parts": [
                {
                    "thoughtSignature": "s",
                    "functionCall": {"id": "c", "name": "f", "args": ARGUMENTS},
                }
            ]
        },
        {"parts": [{"function_response": {"id": "c", "name": "f", "response": "Sunny"}}]},
    ],
    "interactions": [
        {"type": "thought", "summary": [{"type": "text", "text": "Hm."}]},
        {"type": "model_output", "content": [{"type": "text", "text": "So."}]},
        {"type": "function_call", "id": "c", "name": "f", "arguments": ARGUMENTS},
        {"type": "function_result", "call_id": "c", "result": "Sunny"},
    ],
    "bedrock": [
        {"content": [{"reasoningContent": {"reasoningText": {"text": "Hm."}}}, {"text": "So."}]},
        {"content": [{"toolUse": {"toolUseId": "c", "name": "f", "input": ARGUMENTS}}]},
        {"content": [{"toolResult": {"toolUseId": "c", "content": [{"text": "Sunny"}]}}]},
    ],
}


@pytest.mark.parametrize("through_conventions", [False, True])
@pytest.mark.parametrize("api", TURNS)
def test_a_turn_reads_the_same_in_every_api(api, through_conventions):
    turns = conventions.input_messages(TURNS[api]) if through_conventions else TURNS[api]
    thought, text, call, result = (p for each in turns for p in messages.read_message(each).parts)

    assert (thought.kind, thought.text, text.kind, text.text) == ("reasoning", "Hm.", "text", "So.")
    assert (call.kind, call.name, call.call_id, call.value) == ("tool_call", "f", "c", ARGUMENTS)
    assert (result.kind, result.call_id, result.text) == ("tool_result", "c", "Sunny")


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("/api/generate", {"model": "m", "prompt": ""}, ("ollama.generate", "m", True)),
        ("/api/generate", {"text": "", "sampling_params": {}}, ("sglang.generate", None, False)),
        ("/api/embeddings", {"model": "m", "input": ""}, ("openai.embeddings", "m", False)),
        ("/model/a/v1/chat/completions", {"messages": []}, ("openai.chat", None, False)),
        (
            "/model/openai.gpt-1%3A0/invoke",
            {"messages": []},
            ("openai.chat", "openai.gpt-1:0", False),
        ),
        (
            "/model/titan-embed/invoke",
            {"inputText": ""},
            ("bedrock.embeddings", "titan-embed", False),
        ),
        ("/v1/models/mistral:streamRawPredict", {"messages": []}, ("openai.chat", "mistral", True)),
        ("/api/chat", {"messages": []}, None),
        ("/chain/invoke", {"prompt": ""}, None),
        ("/model/stability.sd3/invoke", {"prompt": ""}, None),
        ("/v1/models/imagen:predict", {"instances": []}, None),
        ("/v1/models/m:countTokens", {"contents": []}, None),
        ("/v1/models/count-tokens:rawPredict", {"messages": [], "anthropic_version": ""}, None),
    ],
)
def test_routes_that_several_apis_share(path, body, expected):
    found = wire.request_at(path, body)

    assert (found and (found.protocol.name, found.model, found.is_streamed)) == expected
    assert found is None or wire.may_be_model_url(path)


WORDS = """role type content text parts tool tool_calls function name file image_url uri source
    functionCall toolUse toolResult inlineData reasoningContent tool_use tool_result thinking images
    messages tools system sampling_params generationConfig responseMimeType application/json
    responseSchema enum properties functionDeclarations toolConfig toolSpec options choices message
    usage output candidates error meta_info data embedding results id model status"""
_words = st.sampled_from(WORDS.split())
_values = st.recursive(
    st.none() | st.integers(0, 2) | _words,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_words, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=60)
@given(st.dictionaries(_words, _values, max_size=4))
def test_json_of_any_shape_is_read_without_raising(body):
    assert len(conventions.input_messages([body, *body.values()])) == len(body) + 1
    for protocol in wire.PROTOCOLS.values():
        request = wire.Request(protocol, body, protocol.route)
        read = request.model, request.prompt, request.parameters, request.schema, request.tools
        assert isinstance(read[-1], list)
        conventions.system_instructions(request.system)
        for choice in (reply := request.read_reply(body)).choices:
            conventions.output_message(choice.message, "stop")
        assert isinstance(wire.tool_call_problems(request, reply), list)
