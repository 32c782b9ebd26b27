"""With no `--model`, what a checkpoint's own files show of a fault in its tokenizer."""

import json

import pytest

from sgl_otel.diagnose import checkpoint
from tests.support.chats import BOS, HEALTHY, Chat, user

pytestmark = pytest.mark.slow

BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def adding_bos(engine):
    bos = {"id": BOS, "ids": [engine.tokenizer.bos_token_id], "tokens": [BOS]}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    return {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": BOS, "type_id": 0}}, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {BOS: bos},
    }


def plain(engine):
    record = engine.record(HEALTHY["one turn"])
    record.chat, record.text.messages, record.text.rendered = False, None, "Hello"
    record.tokens.prompt = engine.tokenizer.encode("Hello")
    return record


def tokenizer(report):
    [found] = [each for each in report["stages"] if each["stage"] == "tokenizer"]
    return found["verdict"], found["summary"]


def test_a_sound_checkpoint_passes(engine, smollm2, why):
    """SmolLM2's BOS is the token that opens each turn, which a plain prompt does not need."""
    for served in (engine, smollm2):
        for record in (plain(served), served.record(Chat([user("It's 1234, isn't it?")]))):
            assert tokenizer(why(served.finish(record)))[0] == "ok"


def test_a_pre_tokenizer_that_splits_a_token_of_its_vocabulary(edited, why):
    split = {"type": "Split", "pattern": {"String": "'"}, "behavior": "Isolated", "invert": False}
    steps = {"type": "Sequence", "pretokenizers": [split, BYTES]}
    served = edited("tokenizer.json", pre_tokenizer=steps)
    same, other = (served.finish(served.record(Chat([user(said)]))) for said in ("Hi", "It's me"))
    assert tokenizer(why(same))[0] == "ok"
    cause = why(other)["cause"]
    assert (cause["kind"], '"\'s"' in cause["summary"]) == ("wrong pre-tokenizer", True)


def test_a_space_that_is_added_after_each_control_token(edited, why):
    served = edited("tokenizer.json", pre_tokenizer=BYTES | {"add_prefix_space": True})
    cause = why(served.finish(served.record(HEALTHY["one turn"])))["cause"]
    assert cause["kind"] == "ids differ from the text"


def test_a_bos_on_which_the_files_disagree_is_not_cleared(engine, edited, why):
    served = edited("tokenizer.json", post_processor=adding_bos(engine))
    for record in (plain(served), served.record(HEALTHY["one turn"])):
        verdict, summary = tokenizer(why(served.finish(record)))
        assert (verdict, "tokenizer adds '<s>'" in summary) == ("unknown", True)


def test_a_bos_on_which_they_agree_must_be_there(engine, edited, why):
    served = edited("tokenizer.json", post_processor=adding_bos(engine))
    own = "{{ bos_token }}" + served.template
    (served.folder / "chat_template.jinja").write_text(own)
    whole, lacking = (
        why(served.finish(served.record(HEALTHY["one turn"], each), each))
        for each in (own, served.template)
    )
    assert (tokenizer(whole)[0], lacking["cause"]["kind"]) == ("ok", "BOS missing")


def test_the_bos_of_a_template_that_is_not_judged_is_not_judged(engine, family, why):
    other = family["llama3_1"].replace("{{- bos_token }}", "")
    verdicts = why(engine.finish(engine.record(HEALTHY["one turn"], other), other))["verdicts"]
    assert (verdicts["template"], verdicts["tokenizer"]) == ("unknown", "unknown")


def test_a_missing_bos_is_found_where_the_engine_made_no_text(engine, reference_with, why):
    record = engine.record(HEALTHY["one turn"])
    record.text.rendered = None
    reference = reference_with("{{ bos_token }}" + engine.template)
    assert why(engine.finish(record), "--model", reference)["cause"]["kind"] == "BOS missing"


def test_a_reference_of_which_only_the_tokenizer_is_cached_is_completed(tmp_path, monkeypatch):
    import huggingface_hub

    (snapshot := tmp_path / "models--a--b/snapshots/0").mkdir(parents=True)
    (tmp_path / "models--a--b/refs").mkdir()
    (tmp_path / "models--a--b/refs/main").write_text("0")
    for name in ("config", "tokenizer", "tokenizer_config"):
        (snapshot / f"{name}.json").write_text("{}")

    def download(name, **_):
        (snapshot / "generation_config.json").write_text(json.dumps({"temperature": 0.6}))
        return snapshot

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert checkpoint.named("a/b").generation_config == {"temperature": 0.6}
