"""transformers' `generate`, on a real model."""

import json
import threading

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationMixin,
    LlamaConfig,
    LlamaForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
    TextIteratorStreamer,
    pipeline,
)

import sgl_otel
from sgl_otel.grammar import compile_schema
from tests.support.llama import MODEL
from tests.support.recorded import generation, has, region, regions

pytestmark = [pytest.mark.usefixtures("tracing"), pytest.mark.slow]

QUESTION = [{"role": "user", "content": "What is the capital of France? Answer briefly."}]


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL, padding_side="left")


def chat_inputs(tokenizer):
    return tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")


def tiny_llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes))


def test_the_prompt_is_shown_after_its_chat_template(model, tokenizer):
    inputs = chat_inputs(tokenizer)
    with sgl_otel.region("R"):
        output = model.generate(**inputs, max_new_tokens=24)

    found, length = generation(), inputs["input_ids"].shape[1]
    rendered = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    assert found.prompt == rendered
    assert found.completion == tokenizer.decode(output[0, length:], skip_special_tokens=True)
    assert "Paris" in found.completion
    assert has(
        found,
        {
            "gen_ai.provider.name": "transformers",
            "gen_ai.request.model": MODEL,
            "gen_ai.request.max_tokens": 24,
            "gen_ai.response.finish_reasons": ["stop"],
            "gen_ai.usage.input_tokens": length,
            "gen_ai.usage.output_tokens": output.shape[1] - length,
        },
    )


def test_each_row_of_a_batch_is_a_generation_without_its_padding(model, tokenizer):
    prompts = ["One, two,", "The capital of France is"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    with sgl_otel.region("R"):
        output = model.generate(**inputs, max_new_tokens=2, num_beams=2, num_return_sequences=2)

    texts = tokenizer.batch_decode(output[:, -2:])
    rows = sorted(region().generations, key=lambda row: row.attributes["sgl.batch.index"])
    assert [row.prompt for row in rows] == prompts
    assert [row.completions for row in rows] == [texts[:2], texts[2:]]
    assert has(rows[0], {"gen_ai.response.finish_reasons": ["length", "length"]})
    assert has(rows[0], {"gen_ai.usage.input_tokens": 4, "sgl.request.num_beams": 2})


def test_a_pipeline_is_recorded(model, tokenizer):
    generate = pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
    with sgl_otel.region("R"):
        [reply] = generate(QUESTION, max_new_tokens=3, do_sample=False)

    assert generation().prompt.endswith("<|im_start|>assistant\n")
    assert generation().completion == reply["generated_text"][-1]["content"]


def test_a_streamers_thread_stays_in_the_region_that_made_it(model, tokenizer):
    with sgl_otel.region("R"):
        streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
        options = {**chat_inputs(tokenizer), "streamer": streamer, "max_new_tokens": 3}
        thread = threading.Thread(target=model.generate, kwargs=options)
        thread.start()
        read = "".join(streamer)
        thread.join()

    found = generation()
    assert found.completion == read
    assert 0 < found.attributes["gen_ai.response.time_to_first_chunk"] < found.duration


def test_sampling_gives_the_same_tokens_on_and_off(model, tokenizer):
    def sample():
        torch.manual_seed(1)
        with sgl_otel.region("R"):
            inputs = tokenizer("Once upon", return_tensors="pt")
            return model.generate(**inputs, max_new_tokens=4, do_sample=True, temperature=1.5)

    traced, patched = sample(), GenerationMixin.generate
    assert has(generation(), {"gen_ai.request.temperature": 1.5})
    sgl_otel.shutdown()
    assert GenerationMixin.generate is not patched
    assert sample().equal(traced)


def test_with_no_tokenizer_the_ids_are_shown_and_said_to_be_ids(caplog):
    with sgl_otel.region("R"):
        output = tiny_llama().generate(torch.tensor([[5, 6]]), max_new_tokens=2, min_new_tokens=2)

    found = generation()
    assert json.loads(found.prompt) + json.loads(found.completion) == output[0].tolist()
    assert has(found, {"sgl.prompt.format": "token_ids"})
    assert "pass tokenizer=" in caplog.text


def test_an_encoder_decoders_start_token_is_not_its_output():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    torch.manual_seed(0)
    t5 = T5ForConditionalGeneration(T5Config(vocab_size=32, decoder_start_token_id=7, **sizes))
    with sgl_otel.region("R"):
        output = t5.generate(torch.tensor([[5, 6]]), max_new_tokens=3, suppress_tokens=[0, 1])

    assert json.loads(generation().completion) == output[0, 1:].tolist()


def test_a_model_that_only_pads_is_shown_to_run_to_its_limit():
    model = tiny_llama()
    model.lm_head.weight.data.zero_()
    with sgl_otel.region("R"):
        model.generate(torch.tensor([[5, 6]]), max_new_tokens=3, pad_token_id=0)

    assert json.loads(generation().completion) == [0, 0, 0]
    assert has(generation(), {"gen_ai.response.finish_reasons": ["length"]})


@pytest.mark.parametrize("padding", [0, 2], ids=["its own token", "the end token"])
def test_a_row_that_a_criterion_stopped_is_shown_without_its_padding(padding):
    def stop_the_first(ids, scores, **_):
        return torch.tensor([True, False])

    options = {"max_new_tokens": 3, "pad_token_id": padding, "suppress_tokens": [0, 2]}
    with sgl_otel.region("R"):
        prompts = torch.tensor([[5], [6]])
        tiny_llama().generate(prompts, stopping_criteria=[stop_the_first], **options)

    rows = sorted(region().generations, key=lambda row: row.attributes["sgl.batch.index"])
    assert [len(json.loads(row.completion)) for row in rows] == [1, 3]
    assert [row.attributes["gen_ai.usage.output_tokens"] for row in rows] == [1, 3]


def test_an_end_token_that_the_caller_turned_off_does_not_cut_the_completion():
    model = tiny_llama()
    model.lm_head.weight.data.zero_()
    model.generation_config.eos_token_id = 0
    with sgl_otel.region("R"):
        output = model.generate(torch.tensor([[5]]), max_new_tokens=3, eos_token_id=None)

    assert json.loads(generation().completion) == output[0, 1:].tolist() == [0, 0, 0]


def test_a_failure_is_the_callers_and_the_spans():
    with sgl_otel.region("R"), pytest.raises(IndexError):
        tiny_llama().generate(torch.tensor([[99]]), max_new_tokens=1)

    assert (generation().status, generation().prompt) == ("error", "[99]")


def test_outside_a_region_only_trace_all_records(tracing):
    def call():
        tiny_llama().generate(torch.tensor([[5], [6]]), max_new_tokens=1)

    call()
    assert regions() == []
    sgl_otel.configure(directory=tracing, trace_all=True)
    call()
    assert len(region("text_completion LlamaForCausalLM").generations) == 2


@pytest.mark.parametrize("knows_text", [True, False])
def test_each_row_gets_its_own_verdict_and_ids_are_not_judged(
    model, tokenizer, tracing, knows_text
):
    """With no content there is no text to judge, and the verdict comes from the token ids."""
    sgl_otel.configure(directory=tracing, capture_content=knows_text)
    processor = compile_schema({"enum": ["a", "a long answer"]}, tokenizer).logits_processor()

    def steer(ids, scores):
        """The second row takes the long answer, which the token limit cuts."""
        [long] = tokenizer.encode(" long")
        scores[:, long] += torch.tensor([-1e4, 1e4])
        return scores

    with sgl_otel.region("R"):
        inputs = tokenizer(["x", "y"], return_tensors="pt")
        model.generate(
            **inputs, max_new_tokens=4, do_sample=False, logits_processor=[processor, steer]
        )

    assert [row.attributes["sgl.output.valid"] for row in region().generations] == [True, False]
