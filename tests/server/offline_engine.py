"""A user's program around `sglang.Engine`, with two ranks: `offline_engine.py MODEL PROMPT`."""

import sys
import time

import sglang

import sgl_otel


def generate(region, prompt, **sampling):
    with sgl_otel.region(region):
        engine.generate(prompt, {"temperature": 0, **sampling})
    while len(sgl_otel.search(region)[0].dumps) < 2 * sampling["max_new_tokens"]:
        time.sleep(0.1)


if __name__ == "__main__":
    engine = sglang.Engine(
        model_path=sys.argv[1],
        device="cpu",
        dtype="bfloat16",
        tp_size=2,
        attention_backend="torch_native",
        sampling_backend="pytorch",
        sleep_on_idle=True,
        max_total_tokens=1024,
        context_length=256,
        json_model_override_args='{"max_position_embeddings": 4096}',
    )
    sgl_otel.configure(service_name="batch-job")  # after the plugin was loaded
    letters = {"max_new_tokens": 3, "ebnf": "root ::= [a-z]{200}"}
    engine.generate("Outside any region", letters)
    generate("TWO_RANKS", sys.argv[2], max_new_tokens=4, ignore_eos=True)
    generate("OFFLINE", "A capital of France is", **letters)
    sgl_otel.flush(60)
    with sgl_otel.region("CRASH"):
        engine.generate("The last prompt", {"regex": "crash"})
