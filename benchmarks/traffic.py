"""Records a journal of agent traffic, through the public names of whichever release is imported.

    .venv/bin/python -m benchmarks.traffic FOLDER SPANS [--turns N]

A conversation is a region with one generation and one tool span for each turn. Prompts are 2 to
20 KB, share one of four system messages, and repeat its history. With --turns, each has N turns and
no limit on its size. Prints the count of spans and the bytes of unique text as JSON.
"""

import argparse
import json
import os
import random

import sgl_otel

LONGEST_PROMPT = 20_000


class Traffic:
    def __init__(self) -> None:
        self.spans = self.conversations = self.unique_bytes = 0
        self._draw = draw = random.Random(0)
        letters = "etaoinshrdlucmfw"
        self._words = ["".join(draw.choices(letters, k=draw.randint(2, 9))) for _ in range(5000)]
        self._systems = [self._text(size) for size in (2000, 3000, 4000, 6000)]

        @sgl_otel.traced(kind="tool")
        def lookup(query: str) -> str:
            return self._text(draw.randint(500, 2500))

        self._lookup = lookup

    def converse(self, turns: int | None) -> None:
        draw = self._draw
        self.conversations += 1
        self.spans += 1
        name = draw.choice(["SUPPORT", "SUPPORT", "RESEARCH", "CODE"])
        with sgl_otel.region(name, {"user.id": draw.randrange(1000)}):
            messages = [
                {"role": "system", "content": draw.choice(self._systems)},
                {"role": "user", "content": f"{self._text(200)} ticket-{self.conversations:06}"},
            ]
            for _ in range(turns or draw.randint(2, 8)):
                size = sum(len(message["content"]) for message in messages)
                if size > LONGEST_PROMPT and not turns:
                    break
                with sgl_otel.generation(prompt=messages, model="m") as call:
                    call.completion(answer := self._text(draw.randint(100, 500)), "stop")
                    call.usage(size // 4, len(answer) // 4)
                result = {"role": "user", "content": self._lookup(answer[:40])}
                messages = [*messages, {"role": "assistant", "content": answer}, result]
                self.spans += 2

    def _text(self, size: int) -> str:
        text = " ".join(self._draw.choices(self._words, k=size // 6 + 1))[:size]
        self.unique_bytes += len(text)
        return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("spans", type=int)
    parser.add_argument("--turns", type=int)
    options = parser.parse_args()
    os.environ["SGL_OTEL_JOURNAL_MB"] = "100000"
    sgl_otel.configure(directory=options.folder, endpoint="")
    traffic = Traffic()
    while traffic.spans < options.spans:
        traffic.converse(options.turns)
    sgl_otel.shutdown()
    print(json.dumps({"spans": traffic.spans, "unique_bytes": traffic.unique_bytes}))


if __name__ == "__main__":
    main()
