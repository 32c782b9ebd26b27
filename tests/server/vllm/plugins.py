"""A vLLM plugin for tests: it moves one of our hooks, or adds a reasoning parser."""

import os


def register():
    if os.environ.get("FAULT") == "moved hook":
        from vllm.v1.engine.llm_engine import LLMEngine

        del LLMEngine.abort_request
        return
    from vllm.reasoning import ReasoningParserManager
    from vllm.reasoning.basic_parsers import BaseThinkingReasoningParser

    class ThinksUntilSo(BaseThinkingReasoningParser):
        """The test model has no marks for thinking, so two ordinary words stand in."""

        start_token, end_token = "Well", "So"

    ReasoningParserManager.register_module("so", module=ThinksUntilSo)
