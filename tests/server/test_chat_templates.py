"""What a model is shown of a chat, whatever its template can do."""

import json
import random
import re
import shutil

import pytest

from jackstay.errors import RequestError
from jackstay.models.tokenizer import Tokenizer
from tests.server.scripted import spell, user
from tests.server.templates import FAMILIES, chat, refuse
from tests.tiny_models import QWEN_TEMPLATE

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": None}
TOOLS = [
    {"type": "function", "function": {"name": "XF1", "description": "XD", "parameters": CITY}},
    {"type": "function", "function": {"name": "XF2"}},
]


def show(model, **inputs):
    """The prompt as text."""
    return json.loads(model.ask(tokenize_only=True, **inputs).text)["prompt"]


def make_chat(rng):
    """Any order of roles. Each of its texts is a word of its own that begins with X."""
    words = (f"X{number}Z" for number in range(1000))
    messages = []
    for _ in range(rng.randint(1, 6)):
        role = rng.choice(["system", "user", "user", "assistant", "calls", "calls", "tool"])
        if role != "calls":
            messages.append({"role": role, "content": next(words), "tool_calls": []})
            continue
        calls = [
            {
                "id": f"call_{rng.getrandbits(96):024x}",
                "function": {"name": "XF1", "arguments": json.dumps({"city": next(words)})},
            }
            for _ in range(rng.randint(1, 3))
        ]
        content = rng.choice([None, next(words)])
        messages.append({"role": "assistant", "content": content, "tool_calls": calls})
        for call in rng.sample(calls, rng.choice([len(calls), len(calls) - 1])):
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": next(words)})
    return messages


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_no_part_of_a_chat_is_lost(scripted, with_template, family):
    model = scripted(tokenizer=with_template(family.template, special=family.special))
    rng = random.Random(0)
    for _ in range(30):
        inputs = {"messages": make_chat(rng), "tools": rng.choice([TOOLS, []])}
        prompt = show(model, **inputs)
        assert [word for word in re.findall(r"X\w+", str(inputs)) if word not in prompt] == []


def test_results_follow_their_calls_and_a_cut_call_is_shown(scripted, with_template):
    model = scripted(tokenizer=with_template(FAMILIES["bare JSON, one call a turn, no words"][0]))
    calls = [
        {"id": "a", "function": {"name": "XF1", "arguments": '{"city": "Oslo"}'}},
        {"id": "b", "function": {"name": "XF1", "arguments": '{"city": "Ro'}},
    ]
    results = [{"role": "tool", "tool_call_id": id_, "content": f"X{id_}"} for id_ in "ba"]
    messages = [*user("Hi"), {"role": "assistant", "tool_calls": calls}, *results]
    prompt = show(model, messages=messages, tools=TOOLS)
    assert re.findall(r'"parameters": {"[cm].*?}|X[ab]', prompt) == [
        '"parameters": {"city": "Oslo"}',
        "Xa",
        r'"parameters": {"malformed_arguments": "{\"city\": \"Ro"}',
        "Xb",
    ]


def test_an_ordinary_chat_is_encoded_as_transformers_does(scripted, any_tokenizer):
    model = scripted("", tokenizer=any_tokenizer)
    messages = [{"role": "system", "content": "Be brief."}, *user("What is the year?")]
    model.ask(messages=messages)
    assert model.jobs[0].prompt == any_tokenizer.hf.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )


def test_special_tokens_typed_in_a_chat_stay_text(scripted, any_tokenizer):
    def specials(ids):
        return [id_ for id_ in ids if id_ in any_tokenizer.special_token_ids.values()]

    model = scripted("", tokenizer=any_tokenizer)
    typed = "a" + "".join(any_tokenizer.special_token_ids) + "b"
    for text in ("ab", typed):
        model.ask(messages=user(text), reply_prefix=text)
    plain, ids = (job.prompt for job in model.jobs)
    assert specials(ids) == specials(plain)
    assert spell(any_tokenizer, ids) == spell(any_tokenizer, plain).replace("ab", typed)


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_thinking_and_variables_reach_the_template(scripted, with_template, key):
    content = "{{ m.reasoning_content }}/{{ m.content }}"
    model = scripted(tokenizer=with_template(chat(head="{{ persona }}", content=content)))
    messages = [*user("Hi"), {"role": "assistant", "content": "Yes", key: "Hmm"}, *user("So?")]
    prompt = show(model, messages=messages, chat_template_kwargs='{"persona": "A pirate"}')
    assert prompt.startswith("A pirate") and "Hmm/Yes" in prompt
    with pytest.raises(RequestError, match="cannot set `chat_template`"):
        show(model, messages=messages, chat_template_kwargs='{"chat_template": "{{ 1 }}"}')


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Never on Sundays') }}", "Never on Sundays"),
        ("{{ messages[0].content + 1 }}", "template refused"),
        ("Hello", "leaves a message out"),
    ],
)
def test_a_chat_that_cannot_be_rendered_is_refused(scripted, with_template, template, cause):
    with pytest.raises(RequestError, match=cause):
        show(scripted(tokenizer=with_template(template)), messages=user("Hi"))


def test_a_schema_that_the_template_refuses_is_shown_in_our_own_words(scripted, with_template):
    guard = "{% for t in tools or [] %}" + refuse("t.function.name == 'XF2'") + "{% endfor %}"
    model = scripted(tokenizer=with_template(guard + FAMILIES["JSON in tags"].template))
    assert '{"function": ' in show(model, messages=user("Hi"), tools=TOOLS)
    assert '{"function": ' not in show(model, messages=user("Hi"), tools=TOOLS[:1])


@pytest.mark.parametrize(
    "template",
    [QWEN_TEMPLATE, QWEN_TEMPLATE.replace("<|im_end|>", "{{ '' if loop.last else '<|im_end|>' }}")],
    ids=["always closed", "closed once another follows"],
)
def test_a_turn_ends_where_the_template_ends_it(scripted, with_template, tmp_path, template):
    folder = shutil.copytree(with_template(template).checkpoint_dir, tmp_path / "fine-tune")
    (folder / "generation_config.json").unlink()
    for name, change in [
        ("config.json", {"eos_token_id": None}),
        ("tokenizer_config.json", {"eos_token": "<|endoftext|>"}),
    ]:
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
    model = scripted("Yes.<|im_end|>\n<|im_start|>user\nMore", tokenizer=Tokenizer(folder))
    assert model.ask(messages=user("Hi")).text == "Yes."
