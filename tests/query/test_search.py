"""`search` gives the same answers from the journal, Jaeger and Tempo."""

from datetime import datetime, timedelta, timezone

import pytest

import sgl_otel


def names(source, *arguments, **filters):
    return [found.name for found in sgl_otel.search(*arguments, source=source, **filters)]


def numbers(source, **filters):
    return [found.attributes["number"] for found in sgl_otel.search("MANY", source, **filters)]


def test_every_source_gives_the_records_that_the_journal_does(source, corpus):
    found = sgl_otel.search(None, source, limit=None, since="100d")
    assert len(found) == 311
    assert found.complete
    assert found == sgl_otel.search(None, corpus, limit=None)


def test_a_region_comes_with_its_generations_spans_and_dumps(source):
    (found,) = sgl_otel.search("TEXT_QA", source)
    (generation,) = found.generations

    assert (found.name, found.status, found.service) == ("TEXT_QA", "ok", "shop")
    assert (len(found.trace_id), len(found.span_id), found.parent_id) == (32, 16, None)
    assert timedelta(0) < datetime.now(timezone.utc) - found.start < timedelta(days=1)
    assert [span.name for span in found.spans] == ["gen answer", "graph.step"]
    assert (generation.prompt, generation.completion) == ("Q: Capital of France?\nA:", " Paris")
    assert generation.attributes["gen_ai.response.finish_reasons"] == ["stop"]
    assert found.dumps == ["file:///dumps/step-1.safetensors"]


def test_attributes_keep_their_types_and_their_whole_length(source):
    (found,) = sgl_otel.search("TEXT_QA", source)
    expected = {"ratio": 0.5, "tags": ["a b", "<c>"], "text": "[1, 2]", "long": "é" * 70_000}
    assert {key: found.attributes[key] for key in expected} == expected
    assert [(event.name, event.attributes) for event in found.events] == [
        ("retrieved", {"page": "p" * 70_000, "rank": 1}),
        ("asked", {"page": "short"}),
    ]


def test_chunks_and_content_files_are_joined_again(source):
    (generation,) = sgl_otel.search("TEXT_LONG", source)[0].generations
    assert generation.prompt == "x" * 59_995 + "straddling" + "鳥" * 100_000
    assert generation.completion == "y" * 600_000 + "buried" + "y" * 600_000
    assert generation.incomplete is None


def test_messages_and_choices_come_back_as_they_went_in(source):
    (generation,) = sgl_otel.search("CHAT", source)[0].generations
    assert generation.prompt == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": 'ÉTÉ "x"'},
    ]
    assert (generation.completion, generation.completions) == ("summer", ["summer", "estate"])


def test_a_nested_region_is_found_alone_and_within_the_outer_one(source):
    (outer,), (inner,) = sgl_otel.search("OUTER", source), sgl_otel.search("CHAT", source)
    assert [span.name for span in outer.spans] == ["CHAT", "gen reply", "CHAT"]
    assert (inner.parent_id, inner.spans) == (outer.span_id, outer.spans[1:])


@pytest.mark.parametrize("name", ['say "hi" \\ & {x} ?#%', "batch[0]", "名前\n2"])
def test_a_name_is_text_in_urls_and_queries(source, name):
    assert names(source, name) == [name]
    assert names(source, name[:-1].replace("[", "[[]") + "?") == [name]


@pytest.mark.parametrize("name", ["TEXT", "gen answer", '" || true || name = "', "\ud800", ""])
def test_only_a_regions_whole_name_finds_it(source, name):
    assert names(source, name) == []


def test_a_glob_finds_regions_newest_first(source):
    assert names(source, "TEXT_*") == ["TEXT_LONG", "TEXT_QA"]
    assert names(source, "*A[ST]*") == ["CRASH", "CHAT"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("capital of FRANCE?\na:", ["TEXT_QA"]),
        ("paris", ["TEXT_QA"]),
        ('été "x', ["CHAT", "OUTER"]),
        ("estate", ["CHAT", "OUTER"]),
        ("straddling", ["TEXT_LONG"]),
        ("buried", ["TEXT_LONG"]),
        ("system", []),
        ("free", ["TEXT_QA"]),
        ("no answer", ["FAILS"]),
        ("short", ["TEXT_QA"]),
        ("generation", []),
        ("stop", []),
    ],
)
def test_any_recorded_text_is_found_and_no_word_of_a_protocol(source, recent, text, expected):
    assert names(source, text=text, since=recent) == expected


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"user.tier": "free"}, ["TEXT_QA"]),
        ({"user.tier": "fre"}, []),
        ({"user.tier": "paid", "gen_ai.request.model": "big"}, ["CHAT", "OUTER"]),
        ({"user.tier": "free", "gen_ai.request.model": "big"}, []),
        ({"ratio": "0.50"}, ["TEXT_QA"]),
        ({"tags": "<c>"}, ["TEXT_QA"]),
        ({"tags": ("a b", "<c>")}, ["TEXT_QA"]),
        ({"number": 298, "even": "True"}, ["MANY"]),
        ({"number": 298, "even": 1}, []),
    ],
)
def test_attributes_match_on_the_region_or_below_it(source, recent, attributes, expected):
    assert names(source, attributes=attributes, since=recent) == expected


def test_failed_and_unfinished_regions_are_found_by_status(source, recent):
    (failed,) = sgl_otel.search(source=source, status="error", since=recent)
    (dead,) = sgl_otel.search(source=source, status="unfinished", since=recent)
    assert (failed.name, failed.error) == ("FAILS", "ValueError: no answer")
    assert [(each.status, each.prompt) for each in dead.generations] == [
        ("unfinished", "last words")
    ]
    assert not {"FAILS", "CRASH"} & set(names(source, status="ok"))


def test_times_bound_the_start_inclusively(source):
    starts = [found.start for found in sgl_otel.search("MANY", source, limit=None)][::-1]
    assert numbers(source, since=starts[100], until=starts[102].isoformat()) == [102, 101, 100]
    assert numbers(source, until=starts[1].astimezone().replace(tzinfo=None)) == [1, 0]
    assert (
        len(numbers(source, since=datetime.now(timezone.utc) - starts[296] + timedelta(0, 20))) == 4
    )


def test_durations_bound_the_length_inclusively(source):
    assert numbers(source, min_duration="7ms", max_duration=0.009) == [9, 8, 7]


def test_a_cut_list_holds_the_newest_and_says_that_it_is_cut(source):
    found = sgl_otel.search("MANY", source)
    assert [each.attributes["number"] for each in found] == list(range(299, 279, -1))
    assert not found.complete
    assert "More regions match than the 20 listed" in found.notes[-1]


def test_a_list_that_just_fills_the_limit_is_complete(source):
    assert sgl_otel.search("MANY", source, limit=300, since="1d").complete


def test_a_filter_is_applied_before_the_limit(source):
    assert numbers(source, attributes={"number": 3}, limit=1) == [3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": 3}, "name must be a string"),
        ({"limit": 0}, "limit must be a number from 1 up"),
        ({"status": "bad"}, "one of ok, error, unfinished"),
        ({"since": "yesterday"}, "since must be an age such as 15m"),
        ({"until": 12}, "until must be an age"),
        ({"since": "1m", "until": "1h"}, "swap them"),
        ({"min_duration": "fast"}, "min_duration must be a duration"),
        ({"max_duration": -1}, "max_duration must be a duration"),
        ({"attributes": "a=b"}, "attributes must map"),
        ({"source": 3}, "source must be a path or a URL, not 3"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(sgl_otel.Error, match=message):
        sgl_otel.search(**arguments)
