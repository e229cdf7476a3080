"""Tool calls of models that open them in different ways."""

import json
import random

import pytest

from jackstay.frontends.openai.call_opening import OpeningScanner
from jackstay.models.tool_prompt import spell_out_tools
from jackstay.types import Output

CITY = {"type": "object", "properties": {"city": {"$ref": "#/$defs/c"}}, "$defs": {"c": {}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
OSLO, ROME = '{"city": "Oslo"}', '{"city": "Rome"}'
WEATHER = 'weather",'


@pytest.fixture(params=["whole", "streamed"])
def ask(request, scripted_sdk):
    """The content, the calls and the finish reason, as the official client puts them together."""

    def ask(**fields):
        fields = {"model": "scripted", "messages": [{"role": "user", "content": "Hi"}], **fields}
        if request.param == "whole":
            (choice,) = scripted_sdk.chat.completions.create(tools=TOOLS, **fields).choices
        else:
            with scripted_sdk.chat.completions.stream(tools=TOOLS, **fields) as stream:
                list(stream)
                (choice,) = stream.current_completion_snapshot.choices
        calls = choice.message.tool_calls or []
        assert len({call.id for call in calls}) == len(calls)
        called = [(call.function.name, call.function.arguments) for call in calls]
        return choice.message.content or None, called, choice.finish_reason

    ask.is_streamed = request.param == "streamed"
    return ask


@pytest.mark.parametrize(
    "text", ["Hello <b>there</b> {x}\n", '{"name": "Alice"}', "It ends in <tool_", '{"name": "wea']
)
def test_words_that_open_no_call_come_back_as_they_are(ask, model, text):
    model.replies = [text]
    assert ask() == (text, [], "stop")


@pytest.mark.parametrize(
    "opening",
    [
        '{"name": "weather", "parameters": {"town": 1}}',
        ' [{"name":"weather"',
        '```json\n{\n  "name": "weather",',
        '{"type": "function", "name": "weather"',
        "<function=weather>",
        'weather(city="Oslo")',
        '[weather(city="Oslo")]',
    ],
)
def test_arguments_are_written_under_the_schema_however_a_call_opens(ask, model, opening):
    model.replies = [opening, OSLO]
    assert ask() == (None, [("weather", OSLO)], "tool_calls")
    free, arguments = model.requests[:2]
    assert free.guided_decoding_guide is None
    assert json.loads(free.tools) == TOOLS
    assert arguments.reply_prefix == '{"function": "weather", "arguments":'
    assert json.loads(arguments.guided_decoding_guide) == CITY


def test_words_and_two_calls_with_markers(ask, model):
    model.replies = [
        "Let me see.\n<tool_call>\nnonsense",
        *[WEATHER, OSLO, "\n</tool_call>\n<tool_call>"],
        *['time",', "{}", "\n</tool_call>"],
    ]
    assert ask() == ("Let me see.", [("weather", OSLO), ("time", "{}")], "tool_calls")
    assert json.loads(model.requests[1].guided_decoding_guide) == [WEATHER, 'time",']
    assert model.requests[-1].reply_prefix == (
        f'Let me see.\n<tool_call>\n{{"name": "weather", "arguments":{OSLO}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "time", "arguments":{}}'
    )


def test_a_repeated_call_ends_the_turn(ask, model):
    again = '\n{"name": "weather"'
    model.replies = [WEATHER, OSLO, again, ROME, again, OSLO, again]
    calls = [("weather", OSLO), ("weather", ROME)]
    assert ask(tool_choice="required") == (None, calls, "tool_calls")
    assert model.replies == [again]


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
        {
            "parallel_tool_calls": False,
            "tool_choice": {
                "type": "allowed_tools",
                "allowed_tools": {
                    "mode": "required",
                    "tools": [{"type": "function", "function": {"name": "weather"}}],
                },
            },
        },
    ],
)
def test_one_known_call_takes_one_request(ask, model, fields):
    model.replies = [OSLO]
    assert ask(stop="}", **fields) == (None, [("weather", OSLO)], "tool_calls")
    (request,) = model.requests
    assert request.stop_words is None


def test_max_tokens_counts_every_step(ask, model):
    num_needed = len(WEATHER + OSLO)
    for max_tokens in range(1, num_needed + 3):
        model.replies = [WEATHER, OSLO, "rambling on"]
        _, calls, reason = ask(tool_choice="required", max_tokens=max_tokens)
        if max_tokens >= num_needed:
            assert (calls, reason) == ([("weather", OSLO)], "tool_calls")
        else:
            assert reason == "length"
            assert ask.is_streamed or not calls


def test_with_a_guide_the_words_fit_it(ask, model):
    model.replies = ["Any old words, and many more of them than are needed.", "42"]
    assert ask(max_tokens=2, extra_body={"guided_regex": r"\d+"}) == ("42", [], "stop")
    assert [request.guided_decoding_guide for request in model.requests] == [None, r"\d+"]
    assert model.requests[1].reply_prefix is None


def test_a_call_follows_from_the_thinking(scripted_sdk, model):
    model.replies = [[Output(reasoning_output="Oslo it is."), "The"], WEATHER, OSLO]
    reply = scripted_sdk.chat.completions.create(
        model="scripted",
        messages=[{"role": "user", "content": "Hi"}],
        tools=TOOLS,
        tool_choice="required",
        reasoning_effort="low",
    )
    message = reply.choices[0].message
    assert (message.reasoning, message.reasoning_content) == ("Oslo it is.", "Oslo it is.")
    assert (message.content, message.tool_calls[0].function.arguments) == (None, OSLO)
    assert model.requests[1].reply_prefix == '<think>\nOslo it is.</think>\n\n{"function": "'
    assert [request.thinking_budget for request in model.requests] == [256, None, None, None]


def test_where_a_stream_is_split_changes_nothing():
    bits = ["<tool_call>", "<tool_", "{", '"name": ', '"time"', '"x"', " ", "\n", "```", "[", "a"]
    bits += ["time", "(", "<function=", ">"]
    rng = random.Random(0)
    num_opened = 0
    for _ in range(3000):
        text = "".join(rng.choices(bits, k=rng.randint(1, 8)))
        whole, split = OpeningScanner({"time"}), OpeningScanner({"time"})
        expected, passed, rest = whole.feed(text, is_last=True), "", text
        while rest and not split.opening:
            size = rng.randint(1, 5)
            passed += split.feed(rest[:size], is_last=size >= len(rest))
            rest = rest[size:]
        assert (passed, split.opening) == (expected, whole.opening), text
        assert whole.opening or expected == text
        num_opened += whole.opening is not None
    assert 300 < num_opened < 2700


def test_a_template_without_tools_still_shows_tools_calls_and_results():
    def call(city):
        return {"id": city, "function": {"name": "weather", "arguments": {"city": city}}}

    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Cold?"},
        {"role": "assistant", "content": "", "tool_calls": [call("Tromsø"), call("Rome")]},
        {"role": "tool", "tool_call_id": "Rome", "content": "25"},
        {"role": "tool", "tool_call_id": "Tromsø", "content": "-4"},
        {"role": "assistant", "content": "One more.", "tool_calls": [call("Oslo")]},
        {"role": "tool", "content": "3"},
    ]
    system, *turns = spell_out_tools(messages, TOOLS)
    assert system["content"].startswith("Be brief.")
    assert json.dumps({"function": "weather", "parameters": CITY}) in system["content"]
    assert [turn["role"] for turn in turns] == ["user", "assistant", "user"]
    assert [turn["content"] for turn in turns] == [
        'Cold?\n\nYou called weather with {"city": "Tromsø"}. Its result: -4\n\n'
        'You called weather with {"city": "Rome"}. Its result: 25',
        "One more.",
        'You called weather with {"city": "Oslo"}.\n\nResult: 3\n'
        "Answer in plain words, unless you need another call.",
    ]
