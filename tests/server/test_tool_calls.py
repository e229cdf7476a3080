"""Calls are found where a model really makes them, in the format of its template."""

import json
import random

import pytest

from jackstay.core.chat import call_format
from jackstay.errors import CheckFailedError, GuideError, RequestError, TruncatedError
from jackstay.types import join_outputs
from tests.server.scripted import ScriptedRuntime, guided, user
from tests.server.templates import FAMILIES, OSLO

PLACE = {"city": {"type": "string"}, "days": {"$ref": "#/$defs/days"}, "more": {}}
SCHEMA = {"properties": PLACE, "required": ["city"], "$defs": {"days": {"type": "integer"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "time"}},
]
WEATHER, TIME = ("weather", json.loads(OSLO)), ("time", {})
TAGGED, OURS, XML = (
    FAMILIES[name] for name in ("JSON in tags", "knows no tools", "a tag for each argument")
)


class OneTurnRuntime(ScriptedRuntime):
    """A model that wants to write one text. Each job goes on from what its prompt has of that.

    Under a guide it writes as much as fits the guide, or else the second script.
    """

    max_seq_len = max_prompt_len = 4000

    def choose_script(self, job):
        self.jobs.append(job)
        written = self.tokenizer.hf.decode(job.prompt[len(self.jobs[0].prompt) :])
        if not job.guide and len(self.jobs) == 1:
            return self.scripts[0]
        rest = self.scripts[0]
        for character in "".join(written.split()):
            rest = rest.lstrip().removeprefix(character)
        if not job.guide:
            return rest
        starts = (rest.lstrip()[:end] for end in range(len(rest), 0, -1))
        return next(filter(job.guide.guide.matches, starts), self.scripts[-1])


@pytest.fixture
def make_model(scripted, with_template):
    def make(family, runtime=OneTurnRuntime):
        tokenizer = with_template(family.template, special=family.special)
        return scripted(tokenizer=tokenizer, runtime=runtime)

    return make


def ask(model, *scripts, **inputs):
    """The words, the calls and the finish reason."""
    model.runtime.scripts = scripts
    model.jobs.clear()
    inputs = {"messages": user("Hi"), "tools": TOOLS, "tool_choice": "auto", **inputs}
    whole = join_outputs(model.ask(**inputs).pieces)
    calls = [(call["name"], json.loads(call["arguments"])) for call in whole.tool_calls]
    return whole.text_output, calls, whole.finish_reason


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_call_is_found_and_a_mention_is_not(make_model, family):
    model, rng = make_model(family), random.Random(0)
    calls = [WEATHER, TIME] if family.second_call else [WEATHER]
    for stream in (False, True):
        model.runtime.tokens_per_update = rng.randint(1, 9)
        turn = family.call + family.second_call
        assert ask(model, turn, stream=stream) == ("", calls, "stop")
        assert ask(model, f"I will look.\n{turn}", stream=stream) == ("I will look.", calls, "stop")
        for text in (
            f"A call is `{family.call}`, in short.",
            f'It says "{family.call}" there.',
            f"For example:\n```\n{family.call}\n```\nThat is all.",
            family.call.replace("weather", "delete"),
        ):
            assert ask(model, text, stream=stream, skip_special_tokens=False) == (text, [], "stop")


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_required_call_fits_its_schema_whatever_the_model_wants(make_model, family):
    model = make_model(family)
    inputs = {"tool_choice": "required", "allowed_tools": ["weather"], "stop_words": ["}"]}
    assert ask(model, "I would rather not.", OSLO, **inputs) == ("", [WEATHER], "stop")


@pytest.mark.parametrize(
    "text",
    [
        "Qwen opens a call with `<tool_call>` and then JSON.",
        "<tool_call> is a tag.",
        "It ends in <tool_",
        '{"name": "weather"}',
        '{"name": "weather", "age": 3}',
        '{"function": "wea',
        'weather(city="Oslo")',
        f"You would write {OURS.call} for that.",
        f"You would write {TAGGED.call} for that.",
        "Hello <b>there</b> {x} \n",
    ],
)
def test_words_that_open_no_call_come_back_as_they_are(make_model, text):
    for family in (OURS, TAGGED):
        assert ask(make_model(family), text, stream=True) == (text, [], "stop")


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("For example: ```json\n", "\n```"),
        ("- ```\n  ", "\n  ```"),
        ("Say:\n````markdown\n```\n", "\n```\n````"),
        ("Say:\n```markdown\n```json\n", "\n```"),
        ("Say:\n```\n~~~\n", "\n```"),
        ("Say ``a ` b. ", "``."),
    ],
)
def test_code_of_any_shape_hides_a_call_until_it_ends(make_model, opening, closing):
    for family in (OURS, TAGGED):
        model, text = make_model(family), opening + family.call + closing
        assert ask(model, text, stream=True) == (text, [], "stop")
        assert ask(model, f"{text}\n{family.call}") == (text, [WEATHER], "stop")


def test_a_format_is_the_templates_own_or_else_ours(make_model):
    ours, tagged = make_model(OURS), make_model(TAGGED)
    assert ask(tagged, OURS.call) == (OURS.call, [], "stop")
    assert ask(ours, XML.call) == (XML.call, [], "stop")
    for text in (
        f'```json\n{{\n  "name": "weather",\n  "parameters": {OSLO}\n}}\n```',
        f'<tool_call>[{{"name":"weather","arguments":{OSLO}}}]</tool_call>',
    ):
        assert ask(ours, text) == ("", [WEATHER], "stop")


def test_without_a_tool_choice_a_call_is_text(make_model):
    model = make_model(OURS)
    model.runtime.scripts = [OURS.call]
    assert model.ask(messages=user("Hi"), tools=TOOLS).text == OURS.call


@pytest.mark.parametrize(
    ("city", "more", "expected"),
    [
        ("1984", "1984", {"city": "1984", "more": 1984}),
        (" a\n\nb ", "{'x': [True, None]}", {"city": " a\n\nb ", "more": {"x": [True, None]}}),
        ('"x"', "</function>", {"city": '"x"', "more": "</function>"}),
    ],
)
def test_the_schema_gives_types_to_tagged_arguments(make_model, city, more, expected):
    call = XML.call.replace("Oslo", city).replace("days>\n3", f"more>\n{more}")
    assert ask(make_model(XML), call)[1] == [("weather", expected)]


def test_a_literal_is_parsed_once_however_many_ends_it_seems_to_have(monkeypatch):
    value = call_format.ValueSyntax("=", ", ", ")")
    syntax = call_format.ArgumentSyntax("(", "()", value, value, strings_are_bare=False)
    parsed, parse = [], call_format._read_literal
    monkeypatch.setattr(call_format, "_read_literal", lambda t: parsed.append(t) or parse(t))
    pairs, code = [(1, ")")] * 50, "f(a, b='\"')\n" * 50
    text = f'(pairs={pairs!r}, code={code!r}, more="""a")""")'
    arguments, end = syntax.read(f"{text} and so on)")
    values = [argument.literals[0] for argument in arguments.values()]
    assert (values, end, len(parsed)) == ([[[1, ")"]] * 50, code, 'a")'], len(text), 3)
    assert not any(syntax.read(text[:cut]) for cut in range(0, len(text), 37))


def test_tagged_arguments_that_break_the_schema_are_written_again(make_model):
    model = make_model(XML)
    assert ask(model, XML.call.replace("3", "three"), OSLO) == ("", [WEATHER], "stop")


@pytest.mark.parametrize("family", [TAGGED, XML], ids=["JSON", "tags"])
def test_a_call_has_the_offsets_of_its_quotes(make_model, family, stream):
    schema = SCHEMA | {"properties": PLACE | {"city": {"type": "string", "format": "quote"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    model = make_model(family)
    ask(model, family.call, messages=user("Rain in Oslo?"), tools=tools, stream=stream)
    [call] = join_outputs(model.reply.pieces).tool_calls
    assert call["quotes"] == [{"pointer": "/city", "start": 8, "end": 12}]
    with pytest.raises(CheckFailedError, match="quote"):
        ask(model, family.call, OSLO, messages=user("Rain in Bergen?"), tools=tools, stream=stream)


def test_a_repeated_call_or_a_limit_of_one_ends_the_turn(make_model):
    model, turn = make_model(TAGGED), TAGGED.call + TAGGED.second_call
    assert ask(model, f"{turn}\n{turn}")[1] == [WEATHER, TIME]
    assert ask(model, turn, parallel_tool_calls=False)[1] == [WEATHER]


@pytest.mark.parametrize("family", [TAGGED, XML], ids=["JSON", "tags"])
def test_max_tokens_counts_every_step(make_model, family, stream):
    model = make_model(family)
    ask(model, family.call)
    num_needed = model.reply.last.num_output_tokens
    for max_tokens in range(1, num_needed + 3, 2):
        inputs = {"max_tokens": max_tokens, "allow_truncation": True, "stream": stream}
        _, calls, reason = ask(model, family.call, **inputs)
        assert model.reply.last.num_output_tokens <= max_tokens
        assert (calls, reason) in (([], "length"), ([WEATHER], "stop"))
        assert bool(calls) == (max_tokens > num_needed) or abs(max_tokens - num_needed) < 2
    with pytest.raises(TruncatedError):
        ask(model, family.call, max_tokens=num_needed - 3)


def test_beside_a_guide_the_reply_fits_it_or_calls(make_model):
    model, digits = make_model(TAGGED), guided("regex", r"\d+")
    assert ask(model, "Any old words.", "42", max_tokens=3, **digits) == ("42", [], "stop")
    assert ask(model, f"Let me look that up for you.\n{TAGGED.call}", **digits)[:2] == (
        "",
        [WEATHER],
    )


def test_a_call_follows_from_the_thinking(make_model):
    model = make_model(OURS, ScriptedRuntime)
    inputs = {"tool_choice": "required", "thinking_budget": 30, "tools": TOOLS[1:]}
    assert ask(model, "What time?</think>", "{}", "", **inputs)[1] == [TIME]
    assert model.reply.reasoning == "What time?"
    prompt = model.runtime.tokenizer.hf.decode(model.jobs[1].prompt)
    assert prompt.endswith('What time?</think>\n\n{"function": "time", "arguments":')


@pytest.mark.parametrize(
    ("inputs", "error", "cause"),
    [
        ({"tools": TOOLS * 2}, RequestError, "same name"),
        ({"tools": [{"function": {"name": ""}}]}, RequestError, "does not match"),
        ({"tools": []}, RequestError, "needs a function"),
        ({"allowed_tools": ["date"]}, RequestError, "no function named 'date'"),
        (
            {"tools": [{"function": {"name": "g", "parameters": {"type": "string"}}}]},
            RequestError,
            "of g",
        ),
        (
            {"tools": [*TOOLS, {"function": {"name": "g", "parameters": {"required": 1}}}]},
            GuideError,
            "tools: the parameters of g: ",
        ),
    ],
)
def test_bad_tools_are_refused_before_any_is_called(make_model, inputs, error, cause):
    model = make_model(OURS)
    with pytest.raises(error, match=cause):
        ask(model, "Hello", **inputs)
    assert not model.jobs


def test_a_null_keyword_means_none(make_model):
    nulls = {"properties": {"city": {"type": "string", "enum": None}, "days": {}}, "required": None}
    tools = [{"function": {"name": "weather", "description": None, "parameters": nulls}}]
    assert ask(make_model(OURS), OURS.call, tools=tools)[1] == [WEATHER]
