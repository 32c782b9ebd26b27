"""Reads the replies of SGLang's `/generate`. A batch's outputs are the choices of one reply."""

from sgl_otel.integrations.clients.protocols.reply import Fields, ModelReply, Usage


class GenerateReply(ModelReply):
    def __init__(self) -> None:
        super().__init__()
        self._meta: dict[int, Fields] = {}

    def take(self, event: Fields | list[Fields]) -> None:
        if isinstance(event, list):
            for index, output in enumerate(event):
                self._take_output(index, output)
        elif "text" in event or "meta_info" in event:
            self._take_output(int(event.get("index") or 0), event)
        else:
            self.take_error(event)

    def usage(self, choices_per_prompt: int = 1) -> Usage:
        """Outputs are numbered prompt by prompt, and each repeats the counts of its prompt."""

        def total(key: str, every: int = 1) -> int | None:
            counts = [meta.get(key) for index, meta in self._meta.items() if index % every == 0]
            known = [count for count in counts if count is not None]
            return sum(known) if known else None

        return Usage(
            input=total("prompt_tokens", choices_per_prompt),
            output=total("completion_tokens"),
            cached=total("cached_tokens", choices_per_prompt),
            reasoning=total("reasoning_tokens"),
        )

    def _take_output(self, index: int, output: Fields) -> None:
        meta = self._meta[index] = output.get("meta_info") or {}
        choice = self.choices[index]
        self.id = self.id or meta.get("id")
        self.has_text = "text" in output
        if isinstance(text := output.get("text"), str):
            if _is_cumulative(output, meta, choice.pieces["content"]):
                choice.pieces["content"].clear()
            choice.add("content", text)
        reason = meta.get("finish_reason")
        if isinstance(reason, dict):
            if reason.get("type") == "abort":
                message = reason.get("message") or "The server aborted it."
                self.error = {"message": message, "code": "abort"}
            reason = reason.get("type")
        choice.finish_reason = reason or choice.finish_reason


def _is_cumulative(output: Fields, meta: Fields, earlier: list[str]) -> bool:
    """An event has all the text so far, unless the server has `--incremental-streaming-output`."""
    ids, count = output.get("output_ids"), meta.get("completion_tokens")
    if ids is not None and count is not None:
        return bool(len(ids) >= count)
    if len(earlier) != 1:
        return False
    text = str(output["text"])
    was_trimmed_at_stop = bool(meta.get("finish_reason") and text and earlier[0].startswith(text))
    return text.startswith(earlier[0]) or was_trimmed_at_stop
