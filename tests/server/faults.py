"""An SGLang plugin for tests: it makes faults that no real input causes on demand.

It and the tests signal each other with files in the server's folder.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_parallel

GRAMMARS = "sglang.srt.constrained"

stuck = set()


def register():
    if os.environ.get("FAULT") == "moved hook":
        from sglang.srt.sampling.sampling_pipeline import VerifyStep

        del VerifyStep.commit  # Only speculation calls it.
        return
    backend = f"{GRAMMARS}.base_grammar_backend.BaseGrammarBackend"
    HookRegistry.register(f"{backend}.__init__", use_one_thread, HookType.AFTER)
    HookRegistry.register(f"{backend}._init_value_dispatch", misbehave, HookType.BEFORE)
    manager = f"{GRAMMARS}.grammar_manager.GrammarManager"
    HookRegistry.register(f"{manager}.process_req_with_grammar", on_queued, HookType.AFTER)
    batch = "sglang.srt.managers.schedule_batch.ScheduleBatch"
    HookRegistry.register(f"{batch}.check_decode_mem", run_short_once, HookType.AFTER)
    HookRegistry.register(f"{batch}.check_decode_mem", fail_midway, HookType.BEFORE)
    scheduler = "sglang.srt.managers.scheduler.Scheduler"
    HookRegistry.register(f"{scheduler}.handle_generate_request", keep_the_end, HookType.BEFORE)


def use_one_thread(_, backend, *args, **kwargs):
    backend.executor = ThreadPoolExecutor(1)


def misbehave(backend, key, *_):
    """The compile of `slow-…` lasts until a file of that name exists."""
    if key[1].startswith("slow-"):
        stuck.add(key[1])
        while not Path(key[1]).exists():
            time.sleep(0.01)
    if key[1] == "crash" and get_parallel().tp_rank == 0:  # The rank that has the span.
        os.abort()


def run_short_once(fits, batch, selected_indices=None):
    """The cache seems full when two `crowded` requests are under way, so one is retracted."""
    reqs = [req for req in batch.reqs if req.rid.startswith("crowded") and len(req.output_ids) > 1]
    is_due = len(reqs) > 1 and not any(req.retraction_count for req in reqs)
    return fits and not (is_due and selected_indices is None)


def fail_midway(batch, *_, **__):
    from sglang.srt.managers.req_types import FINISH_ABORT

    for req in batch.reqs:
        if req.rid.startswith("failing") and len(req.output_ids) > 1:
            req.to_finish = FINISH_ABORT("A planted failure", 500)


def keep_the_end(_, request, *args, **kwargs):
    if request.rid.startswith("clipped"):
        request.input_ids = request.input_ids[-2:]


def on_queued(_, manager, req):
    """An `impatient` request has 20 polls of its time limit left once its compile is stuck."""
    if req.rid.startswith("impatient"):
        while req.sampling_params.regex not in stuck:
            time.sleep(0.01)
        req.grammar_wait_ct = manager.SGLANG_GRAMMAR_MAX_POLL_ITERATIONS - 20
    if req.sampling_params.regex:
        Path(f"queued-{req.rid}").touch()
