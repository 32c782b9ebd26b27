"""The logprobs that both engines keep, against those that they give a client who asks."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.server.reading import find, logprobs_of, logprobs_span, named, records_of
from tests.support.model_server import MODEL, ROOT
from tests.support.sglang_server import PYTHON, environment
from tests.support.vllm_server import VllmServer

LONG = "The keeper climbed the stairs at dusk, and when he reached the top he saw the sea. " * 2
UNSAMPLED = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-00"}


def complete(server, headers, **fields):
    body = {"model": MODEL, "temperature": 0, "max_tokens": 4, "ignore_eos": True, **fields}
    reply = server.post("/v1/completions", body, headers=headers, stream=fields.get("stream"))
    assert reply.ok, reply.text
    return reply


def forcing(server, regex):
    fields = {"regex": regex}
    return {"structured_outputs": fields} if isinstance(server, VllmServer) else fields


def assert_follows_the_tokens(region):
    """Greedy tokens, so each entry's best logprob is its own token's."""
    for record in records_of(region):
        for choice in record.choices:
            # The engine runs on while a hang-up is on its way to it.
            entries = logprobs_of(region, choice)[: len(choice.tokens.ids)]
            for token, entry in zip(choice.tokens.ids, entries, strict=True):
                assert entry.rank == 0
                assert entry.top_logprobs[entry.top_ids.index(token)] == entry.logprob


def test_they_are_the_engines_own_for_each_sample_of_a_chunked_batch(either, name):
    options = {"prompt": [name + LONG, "A bee"], "n": 2, "temperature": 1, "top_p": 1, "top_k": -1}
    reply = complete(either, {"x-sgl-region": name}, logprobs=5, max_tokens=2, **options).json()
    region = find(name, either.data, logprobs=4)
    choices = [choice for record in records_of(region) for choice in record.choices]
    for choice, given in zip(choices, reply["choices"], strict=True):
        entries, theirs = logprobs_of(region, choice), given["logprobs"]
        assert [e.logprob for e in entries] == pytest.approx(
            theirs["token_logprobs"], rel=2e-3, abs=1e-3
        )
        for entry, top in zip(entries, theirs["top_logprobs"], strict=True):
            assert entry.top_logprobs[0] == pytest.approx(max(top.values()), rel=2e-3, abs=1e-3)
        span = logprobs_span(region, choice)
        assert len(span.events[0].attributes["sgl.server.logprobs"]) <= 48 * len(entries)
    assert max(s.attributes["sgl.server.batch.size"] for s in named(region, "sample.logprobs")) > 1


def test_a_client_gets_the_same_reply_with_them_as_without(either, name):
    traced, untraced = (
        complete(either, headers, prompt="A bee", logprobs=2, cache_salt=f"{name}-{salt}").json()
        for salt, headers in enumerate([{"x-sgl-region": name}, UNSAMPLED])
    )
    assert traced.keys() == untraced.keys()
    assert traced["choices"] == untraced["choices"]
    assert_follows_the_tokens(find(name, either.data, logprobs=1))


def test_they_are_taken_before_a_bias_and_a_grammar(either, name):
    cases = {"free": {}, "biased": {"logit_bias": {500: 100}}, "forced": forcing(either, "7+")}
    firsts = {}
    for case, fields in cases.items():
        # `So` ends the reasoning that vLLM's parser would wait for.
        options = {"prompt": "So", "max_tokens": 1, "cache_salt": f"{name}-{case}", **fields}
        complete(either, {"x-sgl-region": f"{name}-{case}"}, **options)
        region = find(f"{name}-{case}", either.data, logprobs=1)
        (firsts[case],) = logprobs_of(region, records_of(region)[0].choices[0])
    assert len({(entry.top_ids, entry.top_logprobs) for entry in firsts.values()}) == 1
    assert [(entry.rank > 0, any(entry.masked)) for entry in firsts.values()] == [
        (False, False),
        (True, False),
        (True, True),
    ]


def test_they_survive_a_retraction(recording, name):
    options = {"prompt": ["Once upon a time", "A bee"], "rid": ["crowded-a", "crowded-b"]}
    complete(recording, {"x-sgl-region": name}, max_tokens=12, **options)
    region = find(name, recording.data, logprobs=2)
    assert sorted(record.choices[0].retractions for record in records_of(region)) == [0, 1]
    assert {s.attributes["sgl.server.batch.size"] for s in named(region, "sample.logprobs")} == {2}
    assert_follows_the_tokens(region)


def test_they_survive_a_hang_up_and_on_vllm_a_preemption(either, name):
    options = {"prompt": "Once upon a time", "max_tokens": 240, "stream": True}
    is_vllm = isinstance(either, VllmServer)
    with complete(either, {"x-sgl-region": name}, **options) as reply:
        lines = filter(None, reply.iter_lines(chunk_size=None))
        next(lines)
        if is_vllm:
            assert either.post("/reset_prefix_cache?reset_running_requests=true", {}).ok
        for _ in range(3):
            next(lines)
    region = find(name, either.data, logprobs=1)
    (choice,) = records_of(region)[0].choices
    assert logprobs_span(region, choice).attributes["sgl.server.retractions"] == is_vllm
    assert (choice.finish_reason, choice.text.reply) == (None, None)
    assert_follows_the_tokens(region)


def test_under_speculation_each_accepted_token_has_its_own(recording_vllm, name):
    def accepted():
        metrics = recording_vllm.get("/metrics").text
        return float(re.search(r"spec_decode_num_accepted_tokens_total{.*} (\S+)", metrics)[1])

    before = accepted()
    options = {"prompt": ["a a a a a a", "b c d b"], "max_tokens": 6, "logprobs": 0}
    options["logit_bias"] = {253: 100}  # " a", which the first prompt's drafts then predict
    reply = complete(recording_vllm, {"x-sgl-region": name}, **options).json()
    assert accepted() > before
    region = find(name, recording_vllm.data, logprobs=2)
    for record, given in zip(records_of(region), reply["choices"], strict=True):
        ours = [entry.logprob for entry in logprobs_of(region, record.choices[0])]
        assert ours == pytest.approx(given["logprobs"]["token_logprobs"], rel=2e-3, abs=1e-3)


@pytest.mark.parametrize("place", ["prompts", "output"])
def test_nothing_is_kept_that_spells_a_credential(either, name, place):
    url = "ftp://ann:hunter2secret@a"
    fields = {"prompt": [f"Fetch {url}", f"And {url}"], "max_tokens": 1}
    if place == "output":
        fields = {"prompt": "So", "max_tokens": 32, "ignore_eos": False, **forcing(either, url)}
    reply = complete(either, {"x-sgl-region": name}, **fields)
    assert (url in reply.text) == (place == "output")
    # Each kind of span is written in order, so this request's come last.
    complete(either, {"x-sgl-region": f"{name}-after"}, prompt="Hi", max_tokens=1)
    find(f"{name}-after", either.data, logprobs=1, until=lambda r: named(r, "graph.fingerprint"))
    region = find(name, either.data)
    assert named(region, "sample.logprobs") == named(region, "graph.fingerprint") == []
    assert records_of(region)[0].tokens is None
    assert "hunter2secret" not in repr([(span.attributes, span.events) for span in region.spans])


def test_sglangs_verify_step_gives_the_rows_of_the_accepted_path(tmp_path):
    """Its speculation needs kernels that a CPU lacks, so a program drives the real step."""
    program = Path(__file__).with_name("verify_step.py")
    variables = environment(tmp_path, {"PYTHONPATH": str(ROOT)})
    done = subprocess.run([PYTHON, program], cwd=tmp_path, env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
