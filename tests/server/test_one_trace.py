"""From a client's region to its compile and its rows, through the real server and Jaeger."""

import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from safetensors import safe_open
from transformers import AutoTokenizer

import sgl_otel
from tests.server.reading import ancestors, find, named, only
from tests.support.sglang_server import MODEL, model_folder

TOKENS = 6
QUESTIONS = {
    "alpha": "Name a fruit.",
    "bravo": "Which planet is nearest to the sun, and why is it not the hottest one?",
    "charlie": "Count from one to twenty in words.",
    "delta": "Describe the sea to someone who has never seen it before.",
}


def schema_of(word):
    properties = {f"{word}_answer_in_full_detail": {"type": "string"}}
    return {"type": "object", "properties": properties, "required": list(properties)}


def ask(server, word, region, barrier):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    options = {}
    if word in ("alpha", "bravo"):
        options["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": word, "schema": schema_of(word)},
        }
    barrier.wait()
    with sgl_otel.region(region):
        return client.chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": QUESTIONS[word]}],
            temperature=0,
            max_tokens=TOKENS,
            extra_body={"ignore_eos": True, "return_token_ids": True},
            **options,
        )


def test_concurrent_clients_each_find_their_own_prompt_compile_and_rows(
    server, client_tracing, jaeger, name
):
    barrier = threading.Barrier(len(QUESTIONS) + 1)
    with ThreadPoolExecutor(len(QUESTIONS)) as pool:
        asked = {w: pool.submit(ask, server, w, f"{name}-{w}", barrier) for w in QUESTIONS}
        barrier.wait()
        stranger = server.generate("An untraced neighbour", max_new_tokens=24, ignore_eos=True)
    replies = {word: future.result() for word, future in asked.items()}
    regions = {w: find(f"{name}-{w}", jaeger.query_url, steps=TOKENS) for w in QUESTIONS}

    tokenizer = AutoTokenizer.from_pretrained(model_folder())
    with safe_open(f"{model_folder()}/model.safetensors", "pt") as weights:
        embeddings = weights.get_tensor("model.embed_tokens.weight")
    assert len({region.trace_id for region in regions.values()}) == len(QUESTIONS)
    for word, region in regions.items():
        reply, (generation,) = replies[word], region.generations
        assert generation.prompt == [{"role": "user", "content": QUESTIONS[word]}]
        assert generation.completion == reply.choices[0].message.content
        request = only(region, "sglang.request")
        assert ancestors(region, request) == [generation.name, region.name]
        assert list(request.attributes["sgl.server.request.ids"]) == [reply.id]

        compiles = named(region, "grammar.compile")
        assert len(compiles) == (word in ("alpha", "bravo"))
        steps = named(region, "graph.step")
        assert len(steps) == TOKENS
        assert {span.parent_id for span in compiles + steps} == {request.span_id}
        assert {span.attributes["sgl.region.name"] for span in region.spans} == {region.name}

        # The rows spell out this client's conversation, less the prefix that was cached.
        dumps = [sgl_otel.load_dump(uri, request=region.trace_id) for uri in region.dumps]
        tokens = torch.cat([dump["model.embed_tokens.input"] for dump in dumps])
        prompt = tokenizer.apply_chat_template(generation.prompt, add_generation_prompt=True)
        cached = request.attributes["gen_ai.usage.cache_read.input_tokens"]
        assert tokens[: 1 - TOKENS].tolist() == prompt["input_ids"][cached:]
        assert generation.completion.startswith(tokenizer.decode(tokens[1 - TOKENS :]))
        outputs = torch.cat([dump["model.embed_tokens.output"] for dump in dumps])
        assert torch.equal(outputs, embeddings[tokens])
        for span, dump in zip(steps, dumps, strict=True):
            start, stop = span.attributes["sgl.graph.request.rows"]
            assert len(dump["layers.1.mlp.output"]) == stop - start

        recorded = repr([(span.attributes, span.events) for span in region.spans])
        foreign = [stranger.json()["meta_info"]["id"], "neighbour"]
        for other in set(QUESTIONS) - {word}:
            foreign += [QUESTIONS[other], other, replies[other].id, regions[other].trace_id]
        assert [text for text in foreign if text in recorded] == []

    uris = [uri for region in regions.values() for uri in region.dumps]
    assert len(set(uris)) < len(uris), "the clients never shared a batch"


def test_a_request_gets_only_its_own_logits_from_a_shared_prefill(server, name):
    assert server.post("/flush_cache?timeout=30", {}).ok
    prompts = ["The capital of France is", "One, two, three, four, five, six,"]
    body = {"text": prompts, "sampling_params": {"temperature": 0, "max_new_tokens": 1}}
    # A long neighbour keeps the scheduler in a step while both prompts arrive.
    with server.generate("Once", fields={"stream": True}, max_new_tokens=12, ignore_eos=True):
        replies = server.post("/generate", body, headers={"x-sgl-region": name}).json()
    region = find(name, server.data, steps=2)
    for step in named(region, "graph.step"):
        rid = step.attributes["sgl.graph.request.id"]
        (reply,) = [each for each in replies if each["meta_info"]["id"] == rid]
        dump = sgl_otel.load_dump(step.attributes["sgl.dump.uri"], request=rid)
        logits = dump["logits_processor.output.next_token_logits"]
        assert logits.argmax(-1).tolist() == reply["output_ids"]
        assert len(dump["model.embed_tokens.input"]) == reply["meta_info"]["prompt_tokens"]
        assert step.attributes["sgl.server.forward.mode"] == "extend"
        assert step.attributes["sgl.graph.mode"] == "eager"


@pytest.mark.parametrize("constraint", [{}, {"regex": "[A-Za-z ]{400}"}])
def test_greedy_output_is_the_same_with_the_plugin_on_and_off(server, plain, name, constraint):
    replies = []
    for each in (server, plain):
        assert each.post("/flush_cache?timeout=30", {}).ok
        reply = each.generate(
            "Tell me about Paris.",
            headers={"x-sgl-region": name},
            fields={"return_logprob": True},
            max_new_tokens=16,
            ignore_eos=True,
            **constraint,
        ).json()
        replies.append((reply["text"], reply["meta_info"]["output_token_logprobs"]))
    assert replies[0] == replies[1]
    steps = len(replies[0][1])
    assert steps > 8
    assert len(find(name, server.data, steps=steps).dumps) == steps


def test_a_version_whose_hooks_have_moved_warns_once_and_serves(plain, name):
    assert plain.generate("Hello", headers={"x-sgl-region": name}).ok
    (warning,) = plain.warnings()
    assert "VerifyStep.commit" in warning
    assert "Traceback" not in plain.log()
    assert not plain.data.exists()


def test_only_steps_with_a_traced_request_are_written(server, name):
    def files():
        return set(server.data.rglob("*.safetensors"))

    server.generate("Before", headers={"x-sgl-region": f"{name}-0"}, max_new_tokens=1)
    find(f"{name}-0", server.data, steps=1)
    before = files()
    assert server.generate("No context").ok
    assert server.get("/health_generate", headers={"x-sgl-region": f"{name}-health"}).ok
    unsampled = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-00", "baggage": "sgl.region.name=off"}
    assert server.generate("Not sampled", headers=unsampled).ok
    server.generate("After", headers={"x-sgl-region": name}, max_new_tokens=1)
    (uri,) = find(name, server.data, steps=1).dumps

    assert {path.as_uri() for path in files() - before} == {uri}
    assert sgl_otel.search(f"{name}-health", source=server.data) == []
    # Nor did the warm-up leave a dump: each one names the trace of some request.
    for path in files():
        assert any(request.trace_id for request in sgl_otel.load_dump(path).info.requests)
