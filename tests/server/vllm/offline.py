"""A user's program around the offline `LLM`: `offline.py MODEL graphs|compiled`."""

import json
import sys

from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

import sgl_otel

PROMPTS = ["The capital of France is", "One two three four five six seven eight nine ten", "A bee"]
GREEDY = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)


def start(worker, **options):
    sgl_otel.configure(service_name="batch-job")
    return LLM(
        sys.argv[1],
        dtype="bfloat16",
        max_model_len=64,
        max_num_seqs=4,
        max_num_batched_tokens=64,
        block_size=32,
        kv_cache_memory_bytes=10**7,
        enable_prefix_caching=False,
        worker_cls=f"tests.server.vllm.workers.{worker}",
        kernel_config={"enable_jit_warmup": False},
        **options,
    )


def generate(llm, region):
    with sgl_otel.region(region):
        outputs = llm.generate(PROMPTS, GREEDY)
    return {output.request_id: output.outputs[0].token_ids for output in outputs}


def graphs():
    llm = start("GraphWorker", enforce_eager=True)
    llm.generate("Outside any region", GREEDY)
    with sgl_otel.region("SCHEMA"):
        seven = StructuredOutputsParams(json={"const": 7})
        llm.generate("Say", SamplingParams(structured_outputs=seven, detokenize=False))
    with sgl_otel.region("ABORTED"):
        llm.llm_engine.add_request("unwanted", "Say", GREEDY)
        llm.llm_engine.abort_request(["unwanted"])
    eager = generate(llm, "EAGER")
    llm.collective_rpc("capture_graphs")
    return {"EAGER": eager, "GRAPHS": generate(llm, "GRAPHS")}


def compiled():
    from vllm.compilation.caching import aot_compile_hash_factors

    from sgl_otel.integrations.serving import dumping

    llm = start("PiecewiseWorker")
    report = {"COMPILED": generate(llm, "COMPILED")}
    llm.collective_rpc("capture_graphs")
    report["COMPILED_GRAPHS"] = generate(llm, "COMPILED_GRAPHS")
    report["tapped key"] = aot_compile_hash_factors(llm.llm_engine.vllm_config)[:2]
    dumping.is_on = False
    report["untapped key"] = aot_compile_hash_factors(llm.llm_engine.vllm_config)[:2]
    return report


if __name__ == "__main__":
    result = {"graphs": graphs, "compiled": compiled}[sys.argv[2]]()
    sgl_otel.flush(60)
    with open("report.json", "w") as file:
        json.dump(result, file)
