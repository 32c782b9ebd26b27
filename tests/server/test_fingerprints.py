"""Fingerprints in the real servers, through chunked prefills, cache hits and drafts."""

import random

from tests.server.fingerprints import expect_the_references, wait_for_fingerprints
from tests.server.reading import find, named
from tests.support.sglang_server import Server

TOKENS = 6


def complete(server, prompt, region, **fields):
    """The sample's id, and its tokens."""
    headers = {"x-sgl-region": region}
    if isinstance(server, Server):
        sampling = {"temperature": 0, "max_new_tokens": TOKENS, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, **fields}
        reply = server.post("/generate", body, headers=headers).json()
        return reply["meta_info"]["id"], reply["output_ids"]
    options = {"max_tokens": TOKENS, "ignore_eos": True, "return_token_ids": True}
    reply = server.complete(prompt, headers=headers, **options).json()
    return f"{reply['id']}-0", reply["choices"][0]["token_ids"]


def test_a_fingerprint_is_the_references_up_to_rounding(either, name):
    prompt = random.Random(0).choices(range(500, 510), k=40)
    for region, first in ((name, 0), (f"{name}-cached", 32)):
        id_, output = complete(either, prompt, region)
        fingerprint = wait_for_fingerprints(region, either.data)[id_]
        prefilled = fingerprint.positions[~fingerprint.decoded]
        assert (prefilled[0] >= first, prefilled[-1]) == (True, 39)
        assert fingerprint.positions[fingerprint.decoded][0] == 40
        assert {tap.layer for tap in fingerprint.taps} >= set(range(fingerprint.model.layers))
        expect_the_references(fingerprint, prompt + output)


def test_no_logs_keeps_the_fingerprint_out(recording, name):
    complete(recording, [500, 501], name, no_logs=True)
    complete(recording, [500, 501], f"{name}-later")
    wait_for_fingerprints(f"{name}-later", recording.data)
    assert named(find(name, recording.data), "graph.fingerprint") == []
