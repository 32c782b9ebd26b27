"""SGLang's `/generate`. A batch's outputs are the choices of one reply."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from sgl_otel._core.names import clients, genai
from sgl_otel.wire import deltas
from sgl_otel.wire.documents import Fields, as_list, at, without
from sgl_otel.wire.messages import read_parts
from sgl_otel.wire.protocol import Assembler, Protocol, Request, RequestBody, has_any
from sgl_otel.wire.reply import Reply, Usage, count, error_in, failed_choice, make_choice, total

_PER_TOKEN = ("output_token_logprobs", "output_top_logprobs", "output_token_ids_logprobs")


class _Generate(Protocol):
    name = clients.SGLANG_GENERATE
    route = "/generate"
    operation = genai.TEXT_COMPLETION
    provider = "sglang"
    prompt_fields = ("text", "input_ids")
    has_end_marker = True

    def accepts(self, path: str, body: RequestBody) -> bool:
        return has_any(body, "text", "input_ids", "input_embeds") and (
            path == "/generate" or "sampling_params" in body
        )

    def read(self, body: Any, request: Request) -> Reply:
        error = next(filter(None, map(error_in, as_list(body))), None)
        outputs = [each for each in as_list(body) if has_any(each, "text", "meta_info")]
        metas, choices = [output.get("meta_info") or {} for output in outputs], []
        for position, (output, meta) in enumerate(zip(outputs, metas, strict=True)):
            reason = meta.get("finish_reason")
            parts, index = read_parts(output.get("text")), int(output.get("index", position))
            choices.append(make_choice(index, parts, at(reason, "type") or reason))
            error = error or failed_choice(choices[-1:], at(reason, "message"))
        # Outputs are numbered prompt by prompt, and each repeats the counts of its prompt.
        per_prompt = max(count(dict(request.parameters), "n") or 1, 1)
        firsts = [meta for c, meta in zip(choices, metas, strict=True) if c.index % per_prompt == 0]
        usage = Usage(
            input=total(*(count(meta, "prompt_tokens") for meta in firsts)),
            output=total(*(count(meta, "completion_tokens") for meta in metas)),
            cached=total(*(count(meta, "cached_tokens") for meta in firsts)),
            reasoning=total(*(count(meta, "reasoning_tokens") for meta in metas)),
        )
        has_text = all("text" in output for output in outputs)
        reply_id = metas[0].get("id") if metas else None
        return Reply(reply_id, None, tuple(choices), usage, error, has_text=has_text)

    def events(self, body: Any, request: Request, is_whole: bool) -> Iterator[Fields]:
        for position, output in enumerate(as_list(body)):
            output = {"index": position, **output} if isinstance(body, list) else output
            if has_any(output, "text", "meta_info"):
                meta = {**(output.get("meta_info") or {}), "finish_reason": None}
                text = ""
                for word in deltas.words(output.get("text") or "")[:-1]:
                    text += word
                    yield {**without(output, "error"), "text": text, "meta_info": meta}
                yield without(output, "error")
            if output.get("error"):
                yield {"error": output["error"]}


class _Outputs(Assembler):
    def __init__(self) -> None:
        self._outputs: defaultdict[int, _Output] = defaultdict(_Output)
        self._error: Fields = {}

    def add(self, event: Fields) -> None:
        if "text" in event or "meta_info" in event:
            self._outputs[int(event.get("index") or 0)].add(event)
        elif error_in(event):
            self._error = {"error": event.get("error") or event}

    def body(self) -> Any:
        outputs = [self._outputs[index].whole() for index in sorted(self._outputs)]
        if self._outputs.keys() <= {0}:
            return {**(outputs[0] if outputs else {}), **self._error}
        return [*outputs, self._error] if self._error else outputs


class _Output:
    """An event has all the text so far, unless the server has `--incremental-streaming-output`.

    Nothing says which, and SGLang 0.5.2 sends all the text with only the new ids. So the text is
    taken as cumulative for as long as each event's begins with the one before.
    """

    def __init__(self) -> None:
        self._last: Fields = {}
        self._lists: Fields = {}
        self._pieces: list[str] | None = None
        """Once the events are known to be pieces."""
        self._longest = ""
        self._lengths: list[int] = []
        self._growth = self._repeats = 0

    def add(self, event: Fields) -> None:
        meta, ids = event.get("meta_info") or {}, event.get("output_ids")
        made = count(meta, "completion_tokens") or 0
        if isinstance(text := event.get("text"), str):
            if ids is not None and len(ids) >= made > 0:
                self._pieces, self._longest, self._lengths = None, text, [len(text)]
                self._repeats = 0
            else:
                self._add_text(text, ids, bool(meta.get("finish_reason")))
        for key, items in (("output_ids", ids), *((key, meta.get(key)) for key in _PER_TOKEN)):
            if isinstance(items, list):
                if len(items) >= made:
                    self._lists[key] = []
                self._lists.setdefault(key, []).extend(items)
        self._last = event

    def whole(self) -> Fields:
        output = dict(self._last)
        if "output_ids" in self._lists:
            output["output_ids"] = self._lists["output_ids"]
        if logprobs := without(self._lists, "output_ids"):
            output["meta_info"] = {**(output.get("meta_info") or {}), **logprobs}
        if self._pieces is not None:
            output["text"] = "".join(self._pieces)
        elif self._repeats >= max(self._growth, 1):  # A model that says one token over and over.
            output["text"] = "".join(self._texts_so_far())
        return output

    def _add_text(self, text: str, ids: object, is_last: bool) -> None:
        earlier = self._longest
        was_trimmed_at_stop = is_last and text and earlier.startswith(text)
        if self._pieces is not None:
            self._pieces.append(text)
        elif text.startswith(earlier) or was_trimmed_at_stop:
            self._growth += len(text) > len(earlier) > 0
            self._repeats += bool(text and text == earlier and ids) and (
                ids == self._last.get("output_ids")
            )
            self._longest = max(earlier, text, key=len)
            self._lengths.append(len(text))
        else:
            self._pieces = [*self._texts_so_far(), text]

    def _texts_so_far(self) -> list[str]:
        return [self._longest[:length] for length in self._lengths]


GENERATE = _Generate(_Outputs)
