import pytest

from tests.server.scripted import guided, spell, user
from tests.tiny_models import QWEN_TEMPLATE

NUMBER = guided("regex", r"\d+")
OPEN_TEMPLATE = QWEN_TEMPLATE + "<think>{{ '\\n' }}"


def test_the_answer_follows_the_thought_and_comes_apart(scripted, any_tokenizer, stream):
    server = scripted("<think>\nSix and three.</think> Hmm", "9", tokenizer=any_tokenizer)
    reply = server.ask(stream=stream, thinking_end="</think>", max_tokens=100, **NUMBER)
    assert (reply.reasoning, reply.text) == ("Six and three.", "9")
    thought, answer = server.jobs
    assert (thought.guide, thought.max_tokens) == (None, 50)
    assert answer.prompt[: len(thought.prompt)] == thought.prompt
    added = spell(any_tokenizer, answer.prompt[len(thought.prompt) :])
    assert added == "<think>\nSix and three.</think>\n\n"
    assert reply.last.num_output_tokens == 100 - answer.max_tokens + 1


def test_the_budget_closes_a_thought_that_goes_on(scripted, qwen_tokenizer, stream):
    server = scripted("7" * 99, "9")
    reply = server.ask(stream=stream, thinking_budget=5, max_tokens=8, **NUMBER)
    assert (reply.reasoning, reply.text, reply.last.finish_reason) == ("77777", "9", "stop")
    assert spell(qwen_tokenizer, server.jobs[1].prompt) == "Hello77777</think>\n\n"
    assert server.jobs[1].max_tokens == 3


def test_a_budget_beyond_the_context_leaves_half_of_it_for_the_answer(scripted):
    server = scripted("7" * 999, "9")
    reply = server.ask(text_input="7" * 12, thinking_budget=4096, **NUMBER)
    assert (reply.reasoning, reply.text) == ("7" * 250, "9")


def test_any_text_can_be_the_marker(scripted, qwen_tokenizer):
    server = scripted("It is nine. Answer: ten", "9")
    reply = server.ask(messages=user("Sum?"), thinking_end="Answer: ", reply_prefix="#", **NUMBER)
    assert (reply.reasoning, reply.text) == ("It is nine. ", "9")
    assert spell(qwen_tokenizer, server.jobs[0].prompt).endswith("assistant\n")
    assert spell(qwen_tokenizer, server.jobs[1].prompt).endswith("Answer: #")


def test_a_special_token_can_be_the_marker(scripted, qwen_tokenizer):
    server = scripted("Nine<|im_start|>unseen", "9")
    assert server.ask(thinking_end="<|im_start|>", **NUMBER).reasoning == "Nine"
    assert qwen_tokenizer.special_token_ids["<|im_start|>"] in server.jobs[1].prompt


def test_a_retry_keeps_the_thought(scripted):
    unique = guided("json_schema", {"type": "array", "uniqueItems": True})
    server = scripted("Two numbers", "[1, 1]", "[1, 2]")
    reply = server.ask(thinking_budget=50, **unique)
    assert (reply.reasoning, reply.text, len(server.jobs)) == ("Two numbers", "[1, 2]", 3)
    assert server.jobs[1].prompt == server.jobs[2].prompt


def test_the_grown_prompt_still_fits_the_runtime(scripted):
    server = scripted("7" * 999, "9")
    assert server.ask(text_input="7" * 370, thinking_end="</think>", **NUMBER).text == "9"
    assert len(server.jobs[1].prompt) <= server.runtime.max_prompt_len
    assert len(server.jobs[1].prompt) + server.jobs[1].max_tokens <= server.runtime.max_seq_len


@pytest.mark.parametrize(
    ("template", "scripts", "expected"),
    [
        (QWEN_TEMPLATE, ["<think>\nHm.</think>", "Nine"], ("Hm.", "Nine", "stop")),
        (QWEN_TEMPLATE, ["Nine <think>"], ("", "Nine <think>", "stop")),
        (QWEN_TEMPLATE, [""], ("", "", "stop")),
        (QWEN_TEMPLATE, ["<think>" + "7" * 99], ("7" * 19, "", "length")),
        (OPEN_TEMPLATE, ["Hm.</think>", "Nine"], ("Hm.", "Nine", "stop")),
    ],
)
def test_a_reasoning_model_that_thinks_unasked_in_a_chat(
    scripted, with_template, stream, template, scripts, expected
):
    server = scripted(*scripts, tokenizer=with_template(template, "<think>", "</think>"))
    reply = server.ask(messages=user("Sum?"), max_tokens=20, stream=stream)
    assert (reply.reasoning, reply.text, reply.last.finish_reason) == expected


def test_a_block_that_the_template_opens_is_closed_before_a_guided_answer(scripted, with_template):
    tokenizer = with_template(OPEN_TEMPLATE, "<think>", "</think>")
    server = scripted("9", tokenizer=tokenizer)
    assert server.ask(messages=user("Sum?"), **NUMBER).text == "9"
    assert spell(tokenizer, server.jobs[0].prompt).endswith("<think>\n</think>\n\n")


@pytest.mark.parametrize("inputs", [NUMBER, {"thinking_budget": 0}])
def test_a_template_with_a_switch_is_told_not_to_think(scripted, with_template, inputs):
    switch = "{% if enable_thinking is false %}<think></think>{% endif %}"
    tokenizer = with_template(QWEN_TEMPLATE + switch, "<think>", "</think>")
    server = scripted("9", tokenizer=tokenizer)
    assert server.ask(messages=user("Sum?"), **inputs).text == "9"
    (job,) = server.jobs
    assert spell(tokenizer, job.prompt).endswith("assistant\n<think></think>")


def test_a_raw_prompt_is_never_split_unasked(scripted, with_template):
    server = scripted("<think>Hm.</think>9", tokenizer=with_template(OPEN_TEMPLATE, "<think>"))
    assert server.ask().text == "<think>Hm.</think>9"


@pytest.mark.parametrize("inputs", [{"thinking_budget": 9}, {"thinking_end": "</think>"}])
def test_a_model_that_does_not_reason_gives_its_free_answer_as_the_answer(scripted, inputs):
    reply = scripted("Hello", "").ask(messages=user("Say hi"), **inputs)
    assert (reply.reasoning, reply.text) == ("", "Hello")
