"""The checks. Each returns what it saw.

They hold for a model that knows nothing, as their guides are bounded and so must finish. The
standard library judges the replies, not jackstay's own guide code.
"""

import asyncio
import json
import math
import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

from jackstay.errors import GuideError, RequestError
from jackstay.verify.subject import PROMPT, Failure, Skip, Subject, expect, make_request

Check = Callable[[Subject], Awaitable[str]]

_SCHEMA = {
    "type": "object",
    "properties": {
        "drink": {"enum": ["tea", "café"]},
        "cups": {"type": "integer", "minimum": 1, "maximum": 12},
        "hot": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["drink", "cups", "hot"],
}
_SCHEMA_TEXTS = (
    r'\{"drink": "(tea|café)", "cups": ([1-9]|1[012]), "hot": \[(true|false)(, (true|false))?\]\}'
)
_BAD_GUIDES = [
    ("regex", "(unclosed"),
    ("ebnf_grammar", "root ::= missing"),
    ("json_schema", '{"type": '),
    ("json_schema", '{"type": "integer", "minimum": 2, "maximum": 1}'),
    ("choice", "[]"),
    ("xml", "<a/>"),
]
_NUM_CANCELLED = 4
_CANCEL_TIMEOUT_S = 10


async def _expect_match(subject: Subject, pattern: str, *guide: str, **inputs: Any) -> str:
    """Without a guide, the pattern is the guide."""
    answer = await subject.ask(*guide or ("regex", pattern), **inputs)
    expect(answer.finish_reason == "stop", f"the finish reason is {answer.finish_reason!r}")
    expect(
        re.fullmatch(pattern, answer.text_output, re.ASCII),
        f"{answer.text_output!r} breaks its guide",
    )
    return answer.text_output


def _read_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise Failure(f"{text!r} is not JSON") from None


async def free_text(subject: Subject) -> str:
    answer = await subject.ask(min_tokens=8, max_tokens=8)
    outcome = (answer.num_output_tokens, answer.finish_reason)
    expect(outcome == (8, "length"), f"asked for 8 tokens, got {outcome}")
    return answer.text_output


async def any_json(subject: Subject) -> str:
    """The one guide without a bound: a weak model may not finish it."""
    answer = await subject.ask("json", max_tokens=32, allow_truncation=True)
    expect(
        answer.text_output.startswith(("{", "[")), f"{answer.text_output!r} is no object or array"
    )
    if answer.finish_reason == "length":
        return f"reported as cut: {answer.text_output}"
    _read_json(answer.text_output)
    return answer.text_output


async def json_schema(subject: Subject) -> str:
    return await _expect_match(subject, _SCHEMA_TEXTS, "json_schema", json.dumps(_SCHEMA))


async def regex(subject: Subject) -> str:
    return await _expect_match(subject, r"[A-Z]{2}-\d{3,5}")


async def ebnf_grammar(subject: Subject) -> str:
    grammar = 'root ::= digit ("+" | "*") digit "=?"\ndigit ::= [0-9]'
    return await _expect_match(subject, r"\d[+*]\d=\?", "ebnf_grammar", grammar)


async def lark(subject: Subject) -> str:
    grammar = 'start: "(" DIGIT ("," DIGIT)? ")"\nDIGIT: /[0-9]/'
    try:
        return await _expect_match(subject, r"\(\d(,\d)?\)", "lark", grammar)
    except GuideError as error:
        if "llguidance" in str(error):
            raise Skip("this server has no llguidance") from None
        raise


async def choice(subject: Subject) -> str:
    options = ['"a" \\ b', "naïve", "天気 🙂"]
    pattern = "|".join(map(re.escape, options))
    return await _expect_match(subject, pattern, "choice", json.dumps(options))


async def streaming(subject: Subject) -> str:
    pattern = "([a-z]{1,4}[é天] ){24}"
    pieces = await subject.ask_in_pieces("regex", pattern, stream=True, max_tokens=400)
    texts = [piece.text_output for piece in pieces if piece.text_output]
    expect(re.fullmatch(pattern, "".join(texts)), f"the pieces add up to {''.join(texts)!r}")
    expect(len(texts) > 1, "the whole reply came at once")
    return f"{len(texts)} pieces, no split character"


async def sampling(subject: Subject) -> str:
    async def draw(seed: int | None) -> str:
        return await _expect_match(subject, "[a-z]{12}", temperature=2.0, seed=seed)

    unseeded = set(await asyncio.gather(*(draw(None) for _ in range(4))))
    expect(len(unseeded) > 1, f"four samples were all {unseeded}")
    # A GPU's rounding depends on what shares the batch, and may tip one draw.
    for seed in range(3):
        if await draw(seed) == await draw(seed):
            return f"{len(unseeded)} of 4 samples differ; a seed repeats"
    raise Failure("the same seed gave different replies, three times over")


async def stop_words(subject: Subject) -> str:
    return await _expect_match(subject, r"\d; \d; end", stop_words=["; "])


async def thinking(subject: Subject) -> str:
    return await _expect_match(subject, "yes|no", thinking_budget=8)


async def logprobs(subject: Subject) -> str:
    """Left to itself no model is sure of nine letters, nor would it go on with a tilde."""
    answer = await subject.ask("regex", "~[a-z]{9}", return_log_probs=True)
    spelt = b"".join(bytes(token["bytes"]) for token in answer.logprobs)
    expect(spelt == answer.text_output.encode(), f"their tokens spell {spelt!r}, not the reply")
    probabilities = [math.exp(token["logprob"]) for token in answer.logprobs]
    expect(0 < min(probabilities) < 0.999, f"the probabilities are {probabilities}")
    expect(max(probabilities) < 1.001, f"the probabilities are {probabilities}")
    # Few tokens begin with a tilde, so after the mask the best of them is likely.
    expect(probabilities[0] > 0.05, f"before the mask? The first token has {probabilities[0]:.2g}")
    return f"{len(probabilities)} tokens, from {min(probabilities):.2g} to {max(probabilities):.2g}"


async def quotes(subject: Subject) -> str:
    source = 'Zoë said "no" twice.'
    quote = {"type": "string", "format": "quote", "minLength": 1}
    schema = {"type": "object", "properties": {"said": quote}, "required": ["said"]}
    answer = await subject.ask("json_schema", json.dumps(schema), quote_source=source)
    found = [source[span["start"] : span["end"]] for span in answer.quotes]
    text = answer.text_output
    expect(found and _read_json(text) == {"said": found[0]}, f"{text!r} has the spans {found}")
    return text


async def tool_calls(subject: Subject) -> str:
    function = {"name": "order", "description": "Orders a drink.", "parameters": _SCHEMA}
    try:
        answer = await subject.ask(
            text_input=None,
            messages=json.dumps([{"role": "user", "content": PROMPT}]),
            tools=json.dumps([{"type": "function", "function": function}]),
            tool_choice="required",
            parallel_tool_calls=False,
        )
    except RequestError as error:
        if "chat template" in str(error):
            raise Skip("this model has no chat template") from None
        raise
    names = [call["name"] for call in answer.tool_calls]
    expect(names == ["order"], f"one call of `order` is required, but there are {names}")
    arguments = answer.tool_calls[0]["arguments"]
    text = json.dumps(_read_json(arguments), ensure_ascii=False)
    expect(re.fullmatch(_SCHEMA_TEXTS, text), f"{arguments!r} breaks the tool's schema")
    return f"order({arguments})"


async def cut_reply(subject: Subject) -> str:
    await subject.expect_refusal("max_tokens", "regex", r"(\d,){20}", max_tokens=2)
    return "an error that names max_tokens"


async def final_check(subject: Subject) -> str:
    """Three different numbers out of two: no mask sees that this cannot be."""
    items = {"type": "integer", "minimum": 1, "maximum": 2}
    schema = {"type": "array", "items": items, "minItems": 3, "maxItems": 3, "uniqueItems": True}
    guide = json.dumps(schema)
    await subject.expect_refusal("uniqueItems", "json_schema", guide)
    return "an error that names uniqueItems"


async def bad_inputs(subject: Subject) -> str:
    inputs = {"temperature": -1.0, "top_p": 7.0, "max_tokens": 2**30}
    for name, value in inputs.items():
        await subject.expect_refusal(name, **{name: value})
    return f"{', '.join(inputs)} refused by name"


async def bad_guides_beside_good(subject: Subject) -> str:
    """Each good request has a guide of its own, so a mask that strays to another shows."""
    requests: list[Awaitable[object]] = []
    for index, guide in enumerate(_BAD_GUIDES):
        requests += [
            _expect_match(subject, f"{index}:[a-z]{{16}}:{index}", stream=bool(index % 2)),
            subject.ask(max_tokens=16),
            subject.expect_refusal("", *guide),
        ]
    for outcome in await asyncio.gather(*requests, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
    return f"{len(_BAD_GUIDES)} refused, {2 * len(_BAD_GUIDES)} answered"


async def cancellation(subject: Subject) -> str:
    async def leave_early() -> None:
        # Long, and too random to be drafted, so that it is still running when we leave.
        inputs = {"stream": True, "max_tokens": None, "temperature": 5.0}
        request = make_request("regex", "([a-z]+ ){500}", **inputs)
        async with aclosing(subject.transport.send(request)) as responses:
            await anext(responses)

    async def count_cancelled() -> float:
        return await subject.read_metric("jackstay_cancellations_total")

    goal = await count_cancelled() + _NUM_CANCELLED if subject.metrics_url else None
    await asyncio.gather(*(leave_early() for _ in range(_NUM_CANCELLED)))
    await regex(subject)
    if goal is None:
        return "answers afterwards (--metrics-url shows whether the work stopped)"
    for _ in range(10 * _CANCEL_TIMEOUT_S):
        if await count_cancelled() >= goal:
            return f"{_NUM_CANCELLED} streams left and cancelled"
        await asyncio.sleep(0.1)
    raise Failure(f"streams were not cancelled within {_CANCEL_TIMEOUT_S} s of being left")


CHECKS: list[Check] = [
    free_text,
    any_json,
    json_schema,
    regex,
    ebnf_grammar,
    lark,
    choice,
    streaming,
    sampling,
    stop_words,
    thinking,
    logprobs,
    quotes,
    tool_calls,
    cut_reply,
    final_check,
    bad_inputs,
    bad_guides_beside_good,
    cancellation,
]
