"""`why`'s sampler stage, on drawn logits and a sampler that follows vLLM's order."""

import pytest
import torch

from sgl_otel.diagnose.case import Case
from sgl_otel.diagnose.record import ChoiceRecord, ChoiceTokens, Record, RequestTokens, Server
from sgl_otel.diagnose.stages import sampler
from sgl_otel.integrations.token_scores import score

VOCABULARY, PROMPT = 400, [0, 1, 2]


def draw(logits, output, p):
    counts = torch.bincount(torch.tensor(output, dtype=torch.long), minlength=VOCABULARY)
    for token, bias in p.get("logit_bias", {}).items():
        logits[token] += bias
    seen, penalty = [*PROMPT, *output], p.get("repetition_penalty", 1)
    logits[seen] = logits[seen] * torch.where(logits[seen] > 0, 1 / penalty, penalty)
    logits -= counts * p.get("frequency_penalty", 0) + (counts > 0) * p.get("presence_penalty", 0)
    if not p["temperature"]:
        return int(logits.argmax())
    odds, order = (logits / p["temperature"]).softmax(0).sort(descending=True)
    odds[odds < p.get("min_p", 0) * odds[0]] = 0
    odds[p.get("top_k", VOCABULARY) :] = 0
    odds[odds.cumsum(0) - odds > p.get("top_p", 1) * odds.sum()] = 0
    return int(order[odds.multinomial(1)])


def judged(parameters, used=None, *, tokens=48, seed=0, mask=None, **fields):
    """`used` is what the sampler did in place of the parameters."""
    torch.manual_seed(seed)
    logits = 2 * torch.randn(tokens, VOCABULARY) - 2 * torch.arange(1, VOCABULARY + 1).log() + 8
    masked, output = mask(logits) if mask else logits, []
    for row in masked:
        output.append(draw(row.clone(), output, parameters | (used or {})))
    temperatures = torch.full((tokens,), float(parameters["temperature"]))
    entries = score(logits, temperatures, torch.tensor(output), masked).numpy().tobytes()
    record = Record(
        Server("vllm", vocabulary_size=VOCABULARY),
        parameters=parameters,
        tokens=RequestTokens(PROMPT, parameters.get("logit_bias", {})),
        choices=[ChoiceRecord(tokens=ChoiceTokens(output, entries))],
        **fields,
    )
    return sampler.check(Case(record))


def without_best(logits):
    return logits.scatter(1, logits.argmax(1, keepdim=True), -torch.inf)


@pytest.mark.parametrize(
    "parameters",
    [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 1.4, "presence_penalty": 0.5},
        {"temperature": 0.1},
        {"temperature": 1},
        {"temperature": 2, "top_k": 3},
        {"temperature": 0.7, "top_p": 0.6, "top_k": 20},
        {"temperature": 1, "min_p": 0.2, "frequency_penalty": 0.7},
        {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.5},
        {"temperature": 1, "logit_bias": {0: -100, 300: 12}, "presence_penalty": -1},
    ],
    ids=str,
)
def test_a_right_sampler_is_ok(parameters):
    assert {judged(parameters, seed=seed).verdict for seed in range(4)} == {"ok"}


@pytest.mark.parametrize(
    ("parameters", "used", "said"),
    [
        ({"temperature": 0}, {"temperature": 0.5}, "greedy decoding"),
        ({"temperature": 0, "frequency_penalty": 1}, {"frequency_penalty": 0}, "greedy decoding"),
        ({"temperature": 0}, {"repetition_penalty": 1.2}, "greedy decoding"),
        ({"temperature": 1, "top_k": 4}, {"top_k": 50}, "top_k 4"),
        ({"temperature": 1, "top_p": 0.5}, {"top_p": 1}, "top_p 0.5"),
        ({"temperature": 1, "min_p": 0.3}, {"min_p": 0}, "min_p 0.3"),
        ({"temperature": 1}, {"temperature": 0}, "a lower temperature"),
        ({"temperature": 0.7}, {"temperature": 1.5}, "a higher temperature"),
        ({"temperature": 0.5}, {"logit_bias": {399: 20}}, "far too unlikely"),
    ],
)
def test_a_wrong_sampler_is_named(parameters, used, said):
    found = judged(parameters, used)
    assert (found.verdict, said in found.summary) == ("fault", True), found


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_mask_is_a_fault_only_without_a_grammar(temperature):
    parameters = {"temperature": temperature}
    assert judged(parameters, mask=without_best).verdict == "fault"
    assert judged(parameters, mask=without_best, grammar="regex").verdict == "ok"
    assert judged(parameters | {"logits_processors": 1}, mask=without_best).verdict == "unknown"


def test_ok_gives_the_other_temperatures_that_would_fit():
    short, long = (judged({"temperature": 0.2}, tokens=n).summary for n in (16, 1000))
    assert ("not ruled out" in short, long.endswith("at temperature 0.2")) == (True, True)


def test_tokens_that_would_fit_any_temperature_are_no_all_clear():
    assert judged({"temperature": 50}, {"temperature": 100}, tokens=16).verdict == "unknown"


def test_a_few_sampled_tokens_are_no_all_clear():
    assert judged({"temperature": 1}, tokens=7).verdict == "unknown"
