"""Span and attribute names of the server plugins."""

REQUEST_SPAN = "sglang.request"
ENGINE_REGION = "sglang.Engine"
VLLM_REQUEST_SPAN = "vllm.request"
VLLM_ENGINE_REGION = "vllm.LLM"
RENDERED_GENERATION = "rendered"
LOGPROBS_SPAN = "sample.logprobs"

HTTP_METHOD = "http.request.method"
HTTP_STATUS = "http.response.status_code"
URL_PATH = "url.path"

REQUEST_IDS = "sgl.server.request.ids"
PROMPT_INDEX = "sgl.server.prompt.index"
FORWARD_MODE = "sgl.server.forward.mode"
BATCH_SIZE = "sgl.server.batch.size"
GRAMMAR_KIND = "sgl.server.grammar.kind"
RETRACTIONS = "sgl.server.retractions"

LOGPROBS_EVENT = "sgl.server.content.logprobs"
LOGPROBS = "sgl.server.logprobs"
"""The entries of `_core/logprobs.py` as text, one for each output token."""
