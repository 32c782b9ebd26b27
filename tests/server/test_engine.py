"""`sglang.Engine` in the user's own process, with two ranks and the overlap scheduler."""

import pytest
import torch

import sgl_otel
from tests.server.reading import logprobs_of, named, only, records_of


@pytest.fixture(scope="module")
def regions(offline_engine):
    return {region.name: region for region in sgl_otel.search(None, source=offline_engine)}


def test_the_callers_region_is_joined_and_nothing_else_is_traced(regions):
    assert set(regions) == {"OFFLINE", "TWO_RANKS", "CRASH"}
    region = regions["OFFLINE"]
    request = only(region, "sglang.request")
    assert (region.name, request.parent_id) == ("OFFLINE", region.span_id)
    assert request.service == "batch-job"


def test_one_rank_reports_the_compile(regions):
    assert (
        only(regions["OFFLINE"], "grammar.compile").attributes["sgl.server.grammar.kind"] == "ebnf"
    )


def test_an_offline_call_has_its_record_and_one_ranks_logprobs(regions):
    (record,) = records_of(regions["OFFLINE"])
    assert record.requested == {"temperature": 0, "max_tokens": 3}
    assert (record.grammar, record.server.tensor_parallel) == ("ebnf", 2)
    assert record.files.config["max_position_embeddings"] == 4096
    assert len(logprobs_of(regions["OFFLINE"], record.choices[0])) == 3


def test_a_compile_that_kills_the_engine_is_found_unfinished(regions):
    region = regions["CRASH"]
    assert (region.status, only(region, "grammar.compile").status) == ("unfinished",) * 2
    assert region.generations[0].prompt == "The last prompt"


def test_each_rank_dumps_its_own_shard(regions):
    prefills = {
        step.attributes["sgl.graph.rank"]: sgl_otel.load_dump(
            step.attributes["sgl.dump.uri"], request=step.trace_id
        )
        for step in named(regions["OFFLINE"], "graph.step")
        if step.attributes["sgl.server.forward.mode"] == "extend"
    }
    assert sorted(prefills) == [0, 1]
    first, second = (prefills[rank]["layers.1.mlp.input"] for rank in (0, 1))
    assert first.shape == (5, 576)
    assert torch.equal(first, second)
