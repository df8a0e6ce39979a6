"""What a request may cost, and what its reply says that it did. No I/O."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import xxhash

from shardfleet.spec.llm_keys import LlmKeys, Price, longest_answer
from shardfleet.spec.quota_keys import CALLS, DOLLARS, TOKENS
from shardfleet.spec.receipt import Counts, add_counts

_TEMPLATE = 128  # tokens that a chat template may add
_USUAL_TOKENS_TO_A_UNIT = 0.25
_PICTURE = 2000  # tokens, until a reply has shown more
_UNLIMITED_ANSWER = 4096  # tokens, the same
_NOT_PROMPT = ("model", "temperature", "top_p", "seed", "user", "metadata")


class Usage(NamedTuple):
    input_tokens: float
    output_tokens: float

    def cost(self, price: Price | None) -> Counts:
        cost: Counts = {CALLS: 1, TOKENS: self.input_tokens + self.output_tokens}
        return cost | {DOLLARS: price.of(*self)} if price else cost


def usage_in(reply: Mapping[str, Any]) -> Usage | None:
    usage = reply.get("usage")
    if not isinstance(usage, dict):
        return None
    prompt = usage.get("prompt_tokens", usage.get("input_tokens"))
    answer = usage.get("completion_tokens", usage.get("output_tokens", 0))
    return Usage(prompt, answer) if type(prompt) is int and type(answer) is int else None


def size_of(value: Any) -> int:
    """A request's size: a unit for each byte of its text. No token is shorter, so it has no more tokens than that."""
    if isinstance(value, str):
        return len(value.encode(errors="replace")) + 1
    if isinstance(value, list):
        return sum(map(size_of, value)) + 1
    if isinstance(value, dict):
        if value.get("type") == "image_url":
            return _PICTURE
        return sum(size_of(key) + size_of(item) for key, item in value.items() if key not in _NOT_PROMPT)
    return 1


def most_input_after(earlier: Usage, message: dict[str, Any]) -> float:
    """The tokens of a request that repeats an earlier one and its answer, and adds a message."""
    return earlier.input_tokens + earlier.output_tokens + size_of(message) + _TEMPLATE


class Estimator:
    """Learns from each reply how many tokens a request takes."""

    def __init__(self) -> None:
        self._most_to_a_unit = 1.0
        self._longest_answer = 0.0
        self._means: Counts = {}  # of the recent requests

    def most(self, body: dict[str, Any], size: float) -> Usage:
        answers = body["n"] if type(body.get("n")) is int else 1
        if isinstance(body.get("prompt"), list):
            answers *= len(body["prompt"])
        longest = longest_answer(body) or max(_UNLIMITED_ANSWER, 2 * self._longest_answer)
        return Usage(round(size * self._most_to_a_unit) + _TEMPLATE, answers * longest)

    def likely(self, body: dict[str, Any], size: float) -> Usage:
        """On the high side, by as much as it is usually wrong."""
        if not self._means:
            return Usage(size / 3, longest_answer(body) or 0)
        expected = self._expected(size)
        return expected._replace(output_tokens=expected.output_tokens + 2 * self._means["_error"])

    def _expected(self, size: float) -> Usage:
        return Usage(_first_input_for(size, self._means), self._means["_output"])

    def learn(self, size: float, usage: Usage) -> None:
        self._most_to_a_unit = max(self._most_to_a_unit, (usage.input_tokens - _TEMPLATE) / size)
        self._longest_answer = max(self._longest_answer, usage.output_tokens)
        error = abs(sum(usage) - sum(self._expected(size))) if self._means else sum(usage) / 10
        latest = _measured(usage, size, is_first=True) | {"_error": error}
        self._means = {name: 0.9 * self._means.get(name, now) + 0.1 * now for name, now in latest.items()}


def _measured(usage: Usage, size: float, *, is_first: bool) -> Counts:
    sums: Counts = {"_answers": 1, "_input": usage.input_tokens, "_output": usage.output_tokens}
    if is_first:
        sums |= {"_rows": 1, "_first_input": usage.input_tokens}
        sums |= {"_size": size, "_size_squared": size**2, "_size_by_input": size * usage.input_tokens}
    return sums


def _first_input_for(size: float, mean: Counts) -> float:
    """By a straight line through the requests so far. Their sizes may differ too little to give its slope."""
    slope = _USUAL_TOKENS_TO_A_UNIT
    variance = mean["_size_squared"] - mean["_size"] ** 2
    if variance > 25:
        slope = (mean["_size_by_input"] - mean["_size"] * mean["_first_input"]) / variance
    return max(mean["_first_input"] + min(max(slope, 0.1), 1) * (size - mean["_size"]), 0)


def recipe_tag(llm: LlmKeys) -> str:
    """Another prompt, schema or model costs otherwise, so each has its own measurements."""
    return xxhash.xxh32_hexdigest(json.dumps(llm.recipe, sort_keys=True).encode())


def measurements(usage: Usage, size: float, tag: str, *, is_first: bool) -> Counts:
    """What is recorded beside the bill, for `cost_of_rows`. `is_first` is false for a correction."""
    return {f"{name} {tag}": amount for name, amount in _measured(usage, size, is_first=is_first).items()}


def _measured_for(tag: str, spent: Counts) -> Counts:
    """A recipe that has made no call yet goes by all the others."""
    has_its_own = f"_rows {tag}" in spent
    sums: Counts = {}
    for key, amount in spent.items():
        name, _, its_tag = key.partition(" ")
        if its_tag == tag or not has_its_own:
            add_counts(sums, {name: amount})
    return sums


def cost_of_rows(rows: int, mean_size: float | None, spent: Counts, llm: LlmKeys) -> Counts:
    """By the measurements so far, which take in corrections and failed rows. Empty if there are none."""
    sums = _measured_for(recipe_tag(llm), spent)
    if not sums.get("_rows"):
        return {}
    mean = {name: total / sums["_rows"] for name, total in sums.items()}
    input_tokens = mean["_input"]
    if mean_size is not None and mean["_first_input"]:
        input_tokens *= _first_input_for(mean_size, mean) / mean["_first_input"]
    usage = Usage(rows * input_tokens, rows * mean["_output"])
    return usage.cost(llm.price) | {CALLS: round(rows * mean["_answers"])}
