"""The demo's inference engine: an eager prefill, then a captured graph for each token."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx

import sgl_otel
from sgl_otel.dumps.fingerprint import ATTENTION, find_blocks
from sgl_otel.grammar import compile_schema
from sgl_otel.graph import gdebug

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GRAPH_KIND = "a CUDA graph" if DEVICE == "cuda" else "a traced graph"
MAX_TOKENS = 192
DECODE = "decode"


def load(name: str) -> tuple[Any, Any]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise sgl_otel.Error(
            f"cannot load {name!r}: give --model a causal language model's name or folder. "
            + str(error).partition("\n")[0]
        ) from None
    return model.to(DEVICE).eval(), tokenizer


class DemoEngine:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.cache = transformers.StaticCache(config=model.config, max_cache_len=MAX_TOKENS)
        parameters = inspect.signature(model.forward).parameters
        self.cache_keyword = "cache" if "cache" in parameters else "past_key_values"
        self.slots = torch.arange(MAX_TOKENS, device=DEVICE)
        # A graph reads its inputs from fixed addresses.
        self.token = torch.zeros(1, 1, dtype=torch.long, device=DEVICE)
        self.position = torch.zeros(1, dtype=torch.long, device=DEVICE)

        gdebug.enable(wait=True)
        stacks = [(n, m) for n, m in model.named_modules() if isinstance(m, torch.nn.ModuleList)]
        self.taps = gdebug.watch(model, f"{stacks[0][0]}.*", inputs=False)
        try:
            self.replay = self._capture()
        except (RuntimeError, TypeError) as error:
            raise sgl_otel.Error(
                f"{model.name_or_path} cannot be captured as {GRAPH_KIND}: try a Llama-style "
                "model. " + str(error).partition("\n")[0]
            ) from None
        self.cache.reset()

    def answer(self, question: str, schema: dict[str, Any]) -> str:
        prompt = self._prompt(question)
        with sgl_otel.generation("answer", prompt=prompt, model=self.model.name_or_path) as gen:
            matcher = compile_schema(schema, self.tokenizer, engine="outlines").matcher()
            tokens = self.tokenizer.encode(prompt, add_special_tokens=False)
            prompt_length, cached = len(tokens), 0
            while True:
                tokens += matcher.jump_forward()  # What the schema forces needs no sampling.
                if matcher.is_finished() or len(tokens) >= MAX_TOKENS:
                    break
                logits = self._step(tokens[cached:], start=cached)
                cached = len(tokens)
                tokens.append(int(matcher.mask_logits(logits[0].cpu()).argmax()))
                matcher.advance(tokens[-1])
            gen.completion(matcher.text, "stop" if matcher.is_finished() else "length")
            gen.usage(input_tokens=prompt_length, output_tokens=len(tokens) - prompt_length)
        return matcher.text

    def swap_heads(self) -> int:
        """Damages one layer as a wrong conversion would, and returns its number."""
        blocks = [b for b in find_blocks(self.model.named_modules()) if b.role == ATTENTION]
        block, config = blocks[len(blocks) * 4 // 7], self.model.config
        weight = [each.data for each in block.module.parameters() if each.ndim == 2][-1]
        size = weight.shape[1] // config.num_attention_heads
        weight[:, : 2 * size] = weight[:, : 2 * size].roll(size, 1)
        return block.layer or 0

    def answer_freely(self, question: str) -> str:
        """As in production: each token leaves its top logprobs, and some a fingerprint."""
        self.taps.remove()
        gdebug.enable(mode="flight")
        prompt = self.tokenizer(
            self._prompt(question), add_special_tokens=False, return_tensors="pt"
        )
        ids = self.model.generate(**prompt.to(DEVICE), max_new_tokens=48, do_sample=False)
        return str(self.tokenizer.decode(ids[0, prompt.input_ids.shape[1] :]))

    def _prompt(self, question: str) -> str:
        if self.tokenizer.chat_template is None:
            return f"Q: {question}\nA: "
        messages = [{"role": "user", "content": question}]
        render = self.tokenizer.apply_chat_template
        return str(render(messages, add_generation_prompt=True, tokenize=False))

    @torch.no_grad()
    def _forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        # With a ready mask, transformers reads no tensor's value, which a graph could not do.
        is_hidden = self.slots > positions[:, None]
        mask = (is_hidden * torch.finfo(torch.float32).min)[None, None]
        cache = {self.cache_keyword: self.cache}
        output = self.model(tokens, position_ids=positions[None], attention_mask=mask, **cache)
        logits: torch.Tensor = output.logits[:, -1]
        gdebug.capture_tensor("logits", logits)
        return logits

    def _capture(self) -> Callable[[], torch.Tensor]:
        inputs = (self.token, self.position)
        with gdebug.capturing(key=DECODE):
            self._forward(*inputs)  # The warm-up allocates the cache.
            if DEVICE == "cpu":
                traced = make_fx(lambda token, position: self._forward(token, position))(*inputs)
                return functools.partial(traced, *inputs)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                logits = self._forward(*inputs)

        def replay() -> torch.Tensor:
            graph.replay()
            return logits

        return replay

    def _step(self, tokens: list[int], start: int) -> torch.Tensor:
        """One token replays the graph. A prompt, or a run of forced tokens, is one eager pass."""
        if len(tokens) > 1:
            with gdebug.step():
                positions = self.slots[start : start + len(tokens)]
                return self._forward(torch.tensor([tokens], device=DEVICE), positions)
        self.token.fill_(tokens[0])
        self.position.fill_(start)
        with gdebug.step(key=DECODE):
            return self.replay()
