"""Real models under a grammar, through transformers' `generate`."""

import json

import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import sgl_otel
from sgl_otel.grammar import compile_schema
from tests.support.grammars import MODEL, object_of, records

pytestmark = pytest.mark.slow

VERDICT = object_of(word={"enum": ["高领", "a", "a long answer"]}, sure={"type": "boolean"})
VERDICT |= {"additionalProperties": False}


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@pytest.fixture(scope="module")
def untrained(by_byte):
    """Its logits are noise, and wider than the tokenizer, as most models' are."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    ends = {"eos_token_id": by_byte.eos_token_id, "pad_token_id": 300}
    return LlamaForCausalLM(LlamaConfig(vocab_size=320, num_hidden_layers=1, **sizes, **ends))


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
