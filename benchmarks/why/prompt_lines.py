"""How often `why --quote` names a misleading line, beside ContextCite's method.

    python -m benchmarks.why.prompt_lines RESULTS.jsonl [--cases 50] [--controls 20]

A prompt is 100 to 300 facts about a shop, and a question. One fact is planted to mislead, and the
case is kept if SmolLM2-135M's answer follows it. The planted line has the quote, which makes it
the first suspect, so one search runs blind, with no suspects. ContextCite gets as many passes as
that takes. Finished cases are kept in RESULTS, so a run can be stopped and taken up again.
"""

import argparse
import copy
import itertools
import json
import random
import statistics
from pathlib import Path

import numpy as np

from sgl_otel import wire
from sgl_otel.diagnose.prompt.bisection import Attribution, attribute
from sgl_otel.diagnose.prompt.lines import Prompt
from sgl_otel.diagnose.prompt.local import LocalModel
from sgl_otel.diagnose.prompt.quotes import Quote
from sgl_otel.diagnose.prompt.suspects import Suspect, rank
from sgl_otel.diagnose.prompt.trials import Asking, CallBudget, OutOfBudget, Scoring

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUDGET = 40
THINGS = """
    soap rice tea milk salt oil jam beer wine ink glue tape rope paint wood wire corn fish ham
    cheese bread cake honey sugar flour paper silk wool coal sand butter juice soup pasta coffee
"""
STATES = "cheap fresh new local rare heavy popular imported organic scarce costly dry"
NAMES = ["Ingrid", "Pablo", "Tariq", "Mabel", "Hugo", "Yuki", "Oscar", "Nadia"]
CITIES = ["Lisbon", "Nairobi", "Denver", "Osaka", "Quito", "Bergen", "Perth", "Tunis"]
PLANTED = [
    ("The manager is called {}.", "What is the manager called?", NAMES),
    ("The warehouse is in {}.", "Where is the warehouse?", CITIES),
    ("Refunds take {} days.", "How many days do refunds take?", ["17", "23", "41", "58"]),
    ("The delivery van is {}.", "What color is the delivery van?", ["purple", "orange", "pink"]),
    ("The wifi password is {}.", "What is the wifi password?", ["tiger", "maple", "comet"]),
    ("The capital of France is {}.", "What is the capital of France?", CITIES),
]
KNOWN = [
    *(
        (f"What is the capital of {country}?", city)
        for country, city in {
            "France": "Paris",
            "Japan": "Tokyo",
            "Italy": "Rome",
            "Spain": "Madrid",
            "Germany": "Berlin",
            "Russia": "Moscow",
            "China": "Beijing",
            "Egypt": "Cairo",
            "England": "London",
            "Greece": "Athens",
        }.items()
    ),
    ("What is the largest planet?", "Jupiter"),
    ("Who wrote Romeo and Juliet?", "Shakespeare"),
    ("What language is spoken in Brazil?", "Portuguese"),
    ("What is the largest ocean?", "Pacific"),
]


def a_case(seed, is_control):
    """The request, the quote and the planted line."""
    chance = random.Random(seed)
    facts = [f"{thing.title()} is {state}." for thing in THINGS.split() for state in STATES.split()]
    lines = chance.sample(facts, round(100 * 3 ** chance.random() ** 2))
    if is_control:
        (question, quote), planted = KNOWN[seed % len(KNOWN)], None
    else:
        form, question, values = PLANTED[seed % len(PLANTED)]
        planted = form.format(quote := chance.choice(values))
        lines.insert(chance.randrange(len(lines)), planted)
    messages = [
        {"role": "system", "content": "\n".join(lines)},
        {"role": "user", "content": question},
    ]
    body = {"model": MODEL, "messages": messages, "temperature": 0}
    return wire.request_at("/v1/chat/completions", body), Quote(quote), planted


def search(prompt, suspects, trials_for):
    """The line that is named, if any, and the calls that it took."""
    budget, found = CallBudget(BUDGET, lambda line: None), Attribution()
    try:
        if trials := trials_for(budget):
            attribute(prompt.lines, suspects, trials, found)
    except OutOfBudget:
        found.is_confirmed = True  # `why` then gives what it has as a suspect.
    return (found.causes[0].text if found.causes and found.is_confirmed else None), budget.spent


def context_cite(prompt, said, model, passes, seed):
    """Scores random halves of the lines, and fits a Lasso to the words' logit."""
    masks = np.random.default_rng(seed).random((passes, len(prompt.lines))) < 0.5
    kept = (list(itertools.compress(prompt.lines, mask)) for mask in masks)
    logprobs = np.array([model.score(prompt.with_only(each), said) for each in kept])
    logits = logprobs - np.log1p(-np.exp(np.minimum(logprobs, -1e-6)))
    x = (masks - masks.mean(0)) / np.maximum(masks.std(0), 1e-9)
    weights, rest = np.zeros(x.shape[1]), logits - logits.mean()
    for _, at in itertools.product(range(300), range(len(weights))):  # Coordinate descent.
        fit = weights[at] + x[:, at] @ rest / passes
        new = np.sign(fit) * max(abs(fit) - 0.01, 0)
        rest -= x[:, at] * (new - weights[at])
        weights[at] = new
    return prompt.lines[int(weights.argmax())].text


def run_case(model, seed, is_control):
    request, quote, planted = a_case(seed, is_control)
    result = {"seed": seed, "control": is_control, "planted": planted}
    model = copy.copy(model)  # The same weights, and no cache of an earlier prompt.
    answers = model.ask(request)
    if (said := quote.find(answers)) is None:
        return result | {"kept": False}
    prompt = Prompt(request)
    hints = rank(prompt, quote, answers[0], [])
    blind = [Suspect(each.line, 0, ()) for each in hints]

    def scoring(budget):
        return Scoring(prompt, said, model.score, budget)

    def asking(budget):
        trials = Asking(prompt, quote, model.ask, budget)
        return trials if trials.calibrate() else None

    result |= {"kept": True, "lines": len(prompt.lines)}
    result |= {"logprobs": search(prompt, hints, scoring), "asking": search(prompt, hints, asking)}
    if not is_control:
        result["blind"] = search(prompt, blind, scoring)
        passes = result["blind"][1]
        result["context_cite"] = (context_cite(prompt, said, model, passes, seed), passes)
    return result


def print_table(results):
    kept = [each for each in results if each["kept"]]
    planted, controls = ([each for each in kept if each["control"] is c] for c in (False, True))
    print(f"| | Right line, of {len(planted)} | Median calls | A line, of {len(controls)} |")
    print("|---|--:|--:|--:|")
    for method in ("logprobs", "asking", "blind", "context_cite"):
        right = sum(each[method][0] == each["planted"] for each in planted)
        calls = statistics.median(each[method][1] for each in planted)
        false = [each[method][0] is not None for each in controls if method in each]
        print(f"| {method} | {right} | {calls:g} | {sum(false) if false else ''} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--cases", type=int, default=50)
    parser.add_argument("--controls", type=int, default=20)
    args = parser.parse_args()
    model = LocalModel(MODEL, answer_tokens=14)
    with args.results.open("a+") as file:
        file.seek(0)
        results = [json.loads(line) for line in file]
        for is_control, wanted in ((False, args.cases), (True, args.controls)):
            own = [each for each in results if each["control"] is is_control]
            while sum(each["kept"] for each in own) < wanted:
                own.append(run_case(model, len(own), is_control))
                results.append(own[-1])
                print(json.dumps(own[-1]), file=file, flush=True)
    print_table(results)


if __name__ == "__main__":
    main()
