"""Real models under a grammar, through transformers' `generate`."""

import json

import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import sgl_otel
from sgl_otel.grammar import GrammarError, compile_schema
from tests.support.grammars import MODEL, byte_tokenizer, llama_tokenizer, object_of, records

pytestmark = pytest.mark.slow

VERDICT = object_of(word={"enum": ["高领", "a", "a long answer"]}, sure={"type": "boolean"})
VERDICT |= {"additionalProperties": False}


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@pytest.fixture(scope="module")
def untrained(by_byte):
    """Its logits are noise, and wider than the tokenizer, as most models' are."""
    return noise(320, by_byte.eos_token_id)


def noise(width, end, seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    ends = {"eos_token_id": end, "pad_token_id": width - 20}
    return LlamaForCausalLM(LlamaConfig(vocab_size=width, num_hidden_layers=1, **sizes, **ends))


def generate(model, tokenizer, /, prompts, *processors, **options):
    ids = torch.tensor([tokenizer.encode(prompt) for prompt in prompts])
    options = {"max_new_tokens": 60, "logits_processor": list(processors), **options}
    return model.generate(ids, **options)[:, ids.shape[1] :].tolist()


def check(tokenizer, rows, schema=VERDICT):
    for text in tokenizer.batch_decode(rows, skip_special_tokens=True):
        jsonschema.validate(json.loads(text), schema)


def texts(tokenizer, prompts, sequences):
    return tokenizer.batch_decode(sequences[:, prompts.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("task", records("grammar-tasks.jsonl"), ids=lambda task: task["name"])
def test_a_real_model_fills_the_schema(task, model, tokenizer, tracing):
    messages = [{"role": "user", "content": task["prompt"] + " Answer in JSON."}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    with sgl_otel.region("FILL"):
        processor = compile_schema(task["schema"], tokenizer, strict=True).logits_processor()
        output = model.generate(**inputs, max_new_tokens=100, logits_processor=[processor])
    (text,) = texts(tokenizer, inputs["input_ids"], output)
    jsonschema.validate(json.loads(text), task["schema"], format_checker=jsonschema.FormatChecker())
    attributes = sgl_otel.search("FILL", tracing)[0].generations[0].attributes
    assert attributes["sgl.output.valid"] is True
    assert attributes["sgl.grammar.mask.count"] == output.shape[1] - inputs["input_ids"].shape[1]


def test_a_cut_at_the_token_limit_is_named_as_the_cause(model, tokenizer, tracing):
    processor = compile_schema(VERDICT, tokenizer).logits_processor()
    with sgl_otel.region("CUT"):
        inputs = tokenizer("JSON:", return_tensors="pt")
        model.generate(**inputs, max_new_tokens=3, logits_processor=[processor])
    attributes = sgl_otel.search("CUT", tracing)[0].generations[0].attributes
    assert attributes["sgl.output.valid"] is False
    assert attributes["sgl.output.invalid.cause"] == "token_limit"


@pytest.mark.parametrize("engine", ["outlines", "llguidance"])
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (3, {"do_sample": True, "num_return_sequences": 2}),
        (2, {"num_beams": 4, "num_return_sequences": 2}),
        (1, {"prompt_lookup_num_tokens": 3}),
    ],
    ids=["sampled batch", "beams", "assisted"],
)
def test_every_row_ends_in_valid_json_and_the_processor_can_be_reused(
    rows, options, engine, untrained, by_byte
):
    processor = compile_schema(VERDICT, by_byte, engine).logits_processor()
    torch.manual_seed(0)
    for prompt in ('{"word":"b"}', '{"word":"b"}', '{"word":"b"} and more'):
        prompts = torch.tensor([[row, *by_byte.encode(prompt)] for row in range(rows)])
        output = untrained.generate(
            prompts, max_new_tokens=60, logits_processor=[processor], **options
        )
        for text in texts(by_byte, prompts, output):
            jsonschema.validate(json.loads(text), VERDICT)


@pytest.mark.parametrize("limit", [60, 1], ids=["after a whole output", "after a cut one"])
def test_a_prompt_that_is_the_last_plus_a_token_begins_a_new_output(limit, untrained, by_byte):
    processor = compile_schema(VERDICT, by_byte).logits_processor()
    generate(untrained, by_byte, ["JSON:"], processor, max_new_tokens=limit)
    for prompt in ("JSON:{", 'JSON:{"', 'JSON:{"\n'):
        check(by_byte, generate(untrained, by_byte, [prompt], processor))


def test_it_works_in_a_decode_loop_that_is_not_generate(by_byte):
    processor = compile_schema({"const": [1]}, by_byte, compact=True).logits_processor()
    for prompt in ("JSON:", "JSON:\n"):
        ids = by_byte.encode(prompt)
        for _ in range(5):
            ids.append(int(processor(torch.tensor([ids]), torch.zeros(1, 257)).argmax()))
        assert by_byte.decode(ids) == prompt + "[1]<end><end>"


@pytest.mark.parametrize("sample", [False, True])
@pytest.mark.parametrize("own_tokenizer", [False, True])
def test_a_draft_model_changes_nothing(own_tokenizer, sample, by_byte):
    model, processor = noise(257, 256), compile_schema(VERDICT, by_byte).logits_processor()
    options = {"assistant_model": noise(257, 256, seed=1), "do_sample": sample}
    if own_tokenizer:
        other = llama_tokenizer()
        options["assistant_model"] = noise(len(other), other.eos_token_id, seed=1)
        options |= {"tokenizer": by_byte, "assistant_tokenizer": other}
    rows = generate(model, by_byte, ["Answer in JSON:"], processor, **options)
    check(by_byte, rows)
    assert sample or rows == generate(model, by_byte, ["Answer in JSON:"], processor)


@pytest.mark.parametrize(
    "options",
    [
        {"no_repeat_ngram_size": 2},
        {"no_repeat_ngram_size": 2, "num_beams": 3},
        {"min_new_tokens": 40, "do_sample": True},
    ],
    ids=["greedy", "beams", "no end allowed"],
)
def test_no_token_left_is_an_error(options, untrained, by_byte):
    processor = compile_schema({"const": [1] * 8}, by_byte).logits_processor()
    with pytest.raises(GrammarError, match="Row 0 has no token left"):
        generate(untrained, by_byte, ["List:"], processor, **options)


def test_a_later_processor_that_overrides_the_mask_is_an_error(untrained, by_byte):
    processor = compile_schema(VERDICT, by_byte).logits_processor()
    with pytest.raises(GrammarError, match="last in logits_processor"):
        generate(untrained, by_byte, ["JSON:"], processor, lambda _, s: torch.zeros_like(s))


def test_a_row_that_has_ended_is_no_dead_end(untrained, by_byte):
    schema = {"enum": [1, "abcdefgh"]}
    processor = compile_schema(schema, by_byte).logits_processor()
    options = {"do_sample": True, "no_repeat_ngram_size": 2, "pad_token_id": 256}
    rows = generate(untrained, by_byte, ["x"] * 12, processor, **options)
    assert len(set(map(tuple, rows))) == 2
    check(by_byte, rows, schema)


@pytest.mark.parametrize("engine", ["outlines", "llguidance"])
@pytest.mark.parametrize("ends", [["<turn>"], ["<turn>", "<end>", "\n"], ["}"], ["<end>", " "]])
def test_any_of_the_models_end_tokens_ends_it_and_none_comes_early(ends, engine, untrained):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>"]})
    ids = [tokenizer.encode(end)[0] for end in ends]
    schema = object_of(a=object_of(b={"enum": ["x y", "xy"]})) | {"additionalProperties": False}
    schema["properties"]["a"] |= {"additionalProperties": False}
    if ends == ["}"]:
        schema = schema["properties"]["a"]
    processor = compile_schema(schema, tokenizer, engine).logits_processor()
    options = {"do_sample": True, "top_k": 0, "eos_token_id": ids}
    rows = generate(untrained, tokenizer, ["x"] * 40, processor, **options)
    check(tokenizer, rows, schema)
    assert {next(token for token in row if token in ids) for row in rows} == set(ids)


def scripted(tokenizer, text, prompt="x"):
    """A processor that makes the model prefer `text`, and then the end token."""
    tokens = tokenizer.encode(text)

    def prefer(ids, scores):
        position = ids.shape[1] - len(prompt)
        scores[:, tokenizer.eos_token_id] += 200
        scores[:, tokens[position : position + 1]] += 100
        return scores

    return prefer


@pytest.mark.parametrize("special", [True, False])
def test_a_model_thinks_freely_and_only_its_answer_is_judged(special, untrained, tracing):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["</think>"] * special, special_tokens=True)
    thought = "<think>a </thin <</think>"
    processor = compile_schema(VERDICT, tokenizer).logits_processor(think_end="</think>")
    with sgl_otel.region("THINK"):
        script = scripted(tokenizer, thought + "No JSON")
        (row,) = generate(untrained, tokenizer, ["x"], script, processor, max_new_tokens=99)
    text = tokenizer.decode(row)
    assert text.startswith(thought)
    jsonschema.validate(json.loads(text.removeprefix(thought).removesuffix("<end>")), VERDICT)
    assert sgl_otel.search("THINK", tracing)[0].generations[0].attributes["sgl.output.valid"]


@pytest.mark.parametrize("capture_content", [True, False])
def test_each_row_gets_its_own_verdict_with_no_tokenizer_to_be_found(capture_content, tmp_path):
    sgl_otel.configure(directory=tmp_path, capture_content=capture_content)
    tokenizer = byte_tokenizer()
    processor = compile_schema({"enum": [1, "a long one"]}, tokenizer).logits_processor()
    firsts = tokenizer.convert_tokens_to_ids(["1", '"', "1"])

    def diverge(_, scores):
        scores[range(3), firsts] += 100
        return scores

    with sgl_otel.region("ROWS"):
        options = {"max_new_tokens": 4, "logits_processor": [diverge, processor]}
        noise(320, 256).generate(torch.tensor([[7], [8], [9]]), **options)
    rows = sgl_otel.search("ROWS", tmp_path)[0].generations
    assert [row.attributes["sgl.output.valid"] for row in rows] == [True, False, True]
    assert rows[1].attributes["sgl.output.invalid.cause"] == "token_limit"
