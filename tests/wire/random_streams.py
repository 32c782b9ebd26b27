"""Seeded random streams in each protocol, written without the code that they test.

Where the official client does not assemble a stream, the whole body is drawn with it.
"""

import json
from itertools import pairwise

ALPHABET = 'ab c\n"\\{}é☃😀\u2028'


def text(rng):
    return "".join(rng.choices(ALPHABET, k=rng.randint(1, 12)))


def cut(rng, whole):
    cuts = sorted(rng.sample(range(1, len(whole)), min(rng.randint(0, 4), len(whole) - 1)))
    return [whole[start:end] for start, end in pairwise([0, *cuts, len(whole)])]


def arguments(rng):
    return {"city": text(rng), "days": [rng.randint(0, 9)]}


def interleaved(rng, queues):
    queues = [list(queue) for queue in queues]
    while queues := [queue for queue in queues if queue]:
        yield rng.choice(queues).pop(0)


def chat(rng):
    def call(index):
        opening = {
            "id": f"c{index}",
            "type": "function",
            "function": {"name": "f", "arguments": ""},
        }
        rest = [{"function": {"arguments": p}} for p in cut(rng, json.dumps(arguments(rng)))]
        return [{"tool_calls": [{"index": index, **piece}]} for piece in [opening, *rest]]

    def choice(index):
        deltas = [{"role": "assistant"}]
        for key in rng.sample(
            ["content", "content", "refusal", "reasoning_content", "unheard_of"], 3
        ):
            deltas += [{key: piece} for piece in cut(rng, text(rng))]
        calls = [call(number) for number in range(rng.randint(0, 3))]
        deltas += [*(each[0] for each in calls), *interleaved(rng, (each[1:] for each in calls))]
        for delta in deltas:
            scored = {"token": delta.get("content"), "logprob": -0.5, "top_logprobs": []}
            logprobs = {"content": [scored]} if with_logprobs and "content" in delta else None
            yield {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": None}
        yield {"index": index, "delta": {}, "finish_reason": "tool_calls" if calls else "stop"}

    with_logprobs = rng.random() < 0.3
    choices = [list(choice(index)) for index in range(rng.randint(1, 3))]
    pieces = [*(each[0] for each in choices), *interleaved(rng, (each[1:] for each in choices))]
    head = {"id": "r", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    head |= {"system_fingerprint": "fp", "provider": "alpha"}
    events = [
        {**head, "choices": [each], "usage": None, "obfuscation": text(rng)} for each in pieces
    ]
    usage = {"prompt_tokens": 5, "completion_tokens": 7, "total_tokens": 12}
    return [*events, {**head, "choices": [], "usage": usage}]


def responses(rng):
    started = {"id": "r", "object": "response", "created_at": 1, "model": "m", "output": []}
    started |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    events = [{"type": "response.created", "response": {**started, "status": "in_progress"}}]
    output = []
    for index in range(rng.randint(1, 4)):
        kind = rng.choice(["message", "function_call", "reasoning", "web_search_call"])
        item = {"type": kind, "id": f"i{index}", "status": "completed"}
        place, inner = {"output_index": index, "item_id": item["id"]}, []
        if kind == "message":
            part = {"type": "output_text", "text": text(rng), "annotations": []}
            item |= {"role": "assistant", "content": [part]}
            opening, place = {**item, "content": []}, {**place, "content_index": 0}
            inner = [{"type": "response.content_part.added", "part": {**part, "text": ""}}]
            inner += [
                {"type": "response.output_text.delta", "delta": piece, "logprobs": []}
                for piece in cut(rng, part["text"])
            ]
        elif kind == "function_call":
            item |= {"call_id": f"c{index}", "name": "f", "arguments": json.dumps(arguments(rng))}
            opening, name = {**item, "arguments": ""}, "response.function_call_arguments.delta"
            inner = [{"type": name, "delta": piece} for piece in cut(rng, item["arguments"])]
        elif kind == "reasoning":
            opening = {**item, "summary": []}
            item["summary"] = [{"type": "summary_text", "text": text(rng)}]
        else:
            opening = item = {**item, "action": {"type": "search", "query": text(rng)}}
        events.append(
            {"type": "response.output_item.added", "output_index": index, "item": opening}
        )
        events += [{**event, **place} for event in inner]
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
        output.append(item)
    last = {**started, "status": "completed", "output": rng.choice([output, None])}
    events.append({"type": "response.completed", "response": last})
    return [{**event, "sequence_number": number} for number, event in enumerate(events)]


def anthropic(rng):
    def deltas(kind, key, whole):
        return [{"type": kind, key: piece} for piece in cut(rng, whole)]

    def block():
        kind = rng.choice(
            ["text", "thinking", "tool_use", "server_tool_use", "compaction", "fallback"]
        )
        if kind == "text":
            cited = {"type": "char_location", "cited_text": text(rng), "document_index": 0}
            citations = [{"type": "citations_delta", "citation": cited}] * rng.randint(0, 2)
            return {"type": kind, "text": ""}, citations + deltas("text_delta", "text", text(rng))
        if kind == "thinking":
            signed = {"type": "signature_delta", "signature": "sig"}
            thoughts = deltas("thinking_delta", "thinking", text(rng))
            return {"type": kind, "thinking": "", "signature": ""}, [*thoughts, signed]
        if kind == "compaction":
            return {"type": kind, "content": None}, [
                {"type": "compaction_delta", "content": text(rng)}
            ]
        if kind == "fallback":
            return {"type": kind, "from": {"model": "m"}, "to": {"model": "other"}}, []
        pieces = deltas("input_json_delta", "partial_json", json.dumps(arguments(rng)))
        start = {"type": kind, "id": "c", "name": "web_search", "input": {}}
        return start, rng.choice([pieces, pieces, []])

    usage = {"input_tokens": 5, "output_tokens": 1, "cache_read_input_tokens": 3}
    started = {"id": "r", "type": "message", "role": "assistant", "model": "m", "content": []}
    events = [{"type": "message_start", "message": {**started, "usage": usage}}, {"type": "ping"}]
    count = rng.randint(1, 4)
    for index in range(count):
        start, pieces = block()
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [
            {"type": "content_block_delta", "index": index, "delta": each} for each in pieces
        ]
        is_cut = index == count - 1 and start["type"] in ("text", "tool_use") and rng.random() < 0.3
        events.append({"type": "content_block_stop", "index": index, "incomplete": is_cut})
    counts = {"output_tokens": 9, "input_tokens": rng.choice([None, 6])}
    events.append({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": counts})
    return [*events, {"type": "message_stop"}]


def gemini(rng):
    parts = [{"text": text(rng), "thought": True}, {"text": text(rng)}]
    parts += [{"functionCall": {"name": "f", "args": arguments(rng)}}] * rng.randint(0, 2)
    pieces = [{**part, "text": piece} for part in parts[:2] for piece in cut(rng, part["text"])]
    head = {"responseId": "r", "modelVersion": "m-001"}
    usage = {"promptTokenCount": 11, "candidatesTokenCount": 1, "thoughtsTokenCount": 2}
    usage["cachedContentTokenCount"] = 8

    def body(parts, **more):
        candidate = {"index": 0, "content": {"role": "model", "parts": parts}, **more}
        return {**head, "candidates": [candidate], "usageMetadata": usage}

    *earlier, last = pieces + parts[2:]
    events = [*(body([piece]) for piece in earlier), body([last], finishReason="STOP")]
    return body(parts, finishReason="STOP"), events


def interactions(rng):
    thought, said, given = text(rng), text(rng), arguments(rng)
    call = {"type": "function_call", "id": "c", "name": "f"}
    summary = [{"type": "text", "text": piece} for piece in cut(rng, thought)]
    steps = [
        {"type": "thought", "summary": [{"type": "text", "text": thought}], "signature": "c2ln"},
        {"type": "model_output", "content": [{"type": "text", "text": said}]},
        {**call, "arguments": given},
    ]
    starts = [{"type": "thought"}, {"type": "model_output"}, {**call, "arguments": {}}]
    pieces = [
        [{"type": "thought_summary", "content": each} for each in summary],
        [{"type": "text", "text": piece} for piece in cut(rng, said)],
        [{"type": "arguments_delta", "arguments": p} for p in cut(rng, json.dumps(given))],
    ]
    pieces[0].append({"type": "thought_signature", "signature": "c2ln"})
    started = {"id": "r", "model": "m", "status": "in_progress"}
    events = [{"event_type": "interaction.created", "interaction": started}]
    for index, (start, deltas) in enumerate(zip(starts, pieces, strict=True)):
        events.append({"event_type": "step.start", "index": index, "step": start})
        events += [{"event_type": "step.delta", "index": index, "delta": each} for each in deltas]
        events.append({"event_type": "step.stop", "index": index})
    usage = {"total_input_tokens": 11, "total_output_tokens": 1, "total_thought_tokens": 2}
    ended = {**started, "status": "requires_action", "usage": usage}
    events.append({"event_type": "interaction.completed", "interaction": ended})
    return {**ended, "steps": steps}, events


def converse(rng):
    thought, said = text(rng), text(rng)
    calls = [
        {"toolUseId": f"c{n}", "name": "f", "input": arguments(rng)}
        for n in range(rng.randint(0, 2))
    ]
    content = [{"reasoningContent": {"reasoningText": {"text": thought, "signature": "sig"}}}]
    content += [{"text": said}, *({"toolUse": call} for call in calls)]
    blocks = [[{"reasoningContent": {"text": piece}} for piece in cut(rng, thought)]]
    blocks[0].append({"reasoningContent": {"signature": "sig"}})
    blocks.append([{"text": piece} for piece in cut(rng, said)])
    blocks += [[{"toolUse": {"input": p}} for p in cut(rng, json.dumps(c["input"]))] for c in calls]
    events = [{"messageStart": {"role": "assistant"}}]
    for index, deltas in enumerate(blocks):
        place = {"contentBlockIndex": index}
        if index >= 2:
            start = {"toolUse": {"toolUseId": f"c{index - 2}", "name": "f"}}
            events.append({"contentBlockStart": {**place, "start": start}})
        events += [{"contentBlockDelta": {**place, "delta": delta}} for delta in deltas]
        events.append({"contentBlockStop": place})
    stop = {"stopReason": "tool_use" if calls else "end_turn"}
    usage = {"inputTokens": 3, "outputTokens": 3, "totalTokens": 14, "cacheReadInputTokens": 8}
    metadata = {"usage": usage, "metrics": {"latencyMs": 4}}
    whole = {"output": {"message": {"role": "assistant", "content": content}}, **stop, **metadata}
    return whole, [*events, {"messageStop": stop}, {"metadata": metadata}]


def ollama(rng):
    message = {"role": "assistant", "thinking": text(rng), "content": text(rng)}
    pieces = [{key: piece} for key in ("thinking", "content") for piece in cut(rng, message[key])]
    if calls := [{"function": {"name": "f", "arguments": arguments(rng)}}] * rng.randint(0, 2):
        message["tool_calls"] = calls
        pieces += [{"tool_calls": [call]} for call in calls]
    empty = {"role": "assistant", "content": ""}
    events = [{"model": "m", "message": {**empty, **piece}, "done": False} for piece in pieces]
    end = {
        "model": "m",
        "done": True,
        "done_reason": "stop",
        "prompt_eval_count": 11,
        "eval_count": 3,
    }
    return {**end, "message": message}, [*events, {**end, "message": empty}]
