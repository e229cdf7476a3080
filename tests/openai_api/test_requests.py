"""What each field of a body becomes on the wire, and what is refused."""

import json

import pytest

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": ["integer", "null"], "default": None}}}
EBNF, LARK = 'root ::= "a"', 'start: "a"'
TOOL = {"type": "function", "function": {"name": "f"}}
CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}


def chat(http, **fields):
    return http.post("/chat/completions", json={"model": "scripted", "messages": HELLO, **fields})


def named(schema):
    return {"type": "json_schema", "json_schema": {"name": "n", "strict": True, "schema": schema}}


@pytest.mark.parametrize(
    ("fields", "kind", "source"),
    [
        ({"response_format": {"type": "text"}}, None, None),
        ({"response_format": {"type": "json_object"}}, "json_schema", {"type": "object"}),
        ({"response_format": named(SCHEMA)}, "json_schema", SCHEMA),
        ({"response_format": named({})}, "json_schema", {}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, "json_schema", SCHEMA),
        ({"response_format": {"type": "json", "schema": SCHEMA}}, "json_schema", SCHEMA),
        ({"response_format": {"type": "regex", "regex": "a+"}}, "regex", "a+"),
        ({"response_format": {"type": "ebnf", "ebnf": EBNF}}, "ebnf_grammar", EBNF),
        ({"structured_outputs": {"json": SCHEMA}}, "json_schema", SCHEMA),
        ({"structured_outputs": {"json_object": True}}, "json_schema", {"type": "object"}),
        ({"structured_outputs": {"regex": "a+", "json": None}}, "regex", "a+"),
        ({"structured_outputs": {"choice": ["é", "b"]}}, "choice", ["é", "b"]),
        ({"structured_outputs": {"grammar": EBNF}}, "ebnf_grammar", EBNF),
        ({"structured_outputs": {"grammar": LARK}}, "lark", LARK),
        ({"guided_json": SCHEMA}, "json_schema", SCHEMA),
        ({"guided_json": json.dumps(SCHEMA)}, "json_schema", SCHEMA),
        ({"guided_regex": "a+"}, "regex", "a+"),
        ({"guided_choice": ["a"]}, "choice", ["a"]),
        ({"guided_grammar": EBNF}, "ebnf_grammar", EBNF),
        ({"regex": "a+"}, "regex", "a+"),
        ({"regex": ""}, "regex", ""),
        ({"ebnf": EBNF}, "ebnf_grammar", EBNF),
        ({"json_schema": json.dumps(SCHEMA)}, "json_schema", SCHEMA),
        ({"json_schema": SCHEMA}, "json_schema", SCHEMA),
        ({"grammar": EBNF}, "ebnf_grammar", EBNF),
        ({"guided_decoding_guide_type": "lark", "guided_decoding_guide": LARK}, "lark", LARK),
        ({"guided_regex": "a+", "structured_outputs": {"regex": "a+"}}, "regex", "a+"),
    ],
)
@pytest.mark.parametrize("route", ["/chat/completions", "/completions"])
def test_every_spelling_of_a_guide(http, model, route, fields, kind, source):
    prompt = {"prompt": "Hello"} if route == "/completions" else {"messages": HELLO}
    assert http.post(route, json=prompt | fields).status_code == 200
    (request,) = model.requests
    sent = request.guided_decoding_guide
    assert request.guided_decoding_guide_type == kind
    assert (json.loads(sent) if kind in ("json_schema", "choice") else sent) == source


@pytest.mark.parametrize(
    ("fields", "inputs"),
    [
        ({}, {}),
        ({"max_tokens": 5, "max_completion_tokens": 7}, {"max_tokens": 7}),
        ({"stop": "x"}, {"stop_words": ["x"]}),
        ({"stop": []}, {}),
        ({"seed": 0, "temperature": 0.5}, {"seed": 0, "temperature": 0.5}),
        ({"seed": -2}, {"seed": 2**64 - 2}),
        ({"seed": -1, "top_k": -1}, {}),
        ({"ignore_eos": True}, {"end_id": -1}),
        ({"top_p": 0}, {"top_p": 0, "top_k": 1}),
        ({"repeat_penalty": 1.5, "min_p": 0.1}, {"repetition_penalty": 1.5, "min_p": 0.1}),
        ({"guided_decoding_backend": "guidance"}, {"grammar_engine": "llguidance"}),
        ({"reasoning_effort": "low"}, {"thinking_budget": 256}),
        (
            {"reasoning_effort": "high", "max_tokens": 100},
            {"thinking_budget": 50, "max_tokens": 100},
        ),
        ({"chat_template_kwargs": {"enable_thinking": True}}, {"thinking_end": "</think>"}),
        ({"reasoning_effort": "max"}, {"thinking_budget": 65536}),
        ({"chat_template_kwargs": {"thinking": False}}, {"thinking_budget": 0}),
        ({"priority": 3, "store": True, "verbosity": "low", "request_id": "r", "rid": "r"}, {}),
        ({"no_stop_trim": True}, {"include_stop_str_in_output": True}),
        ({"logprobs": True, "top_logprobs": 2}, {"return_log_probs": True, "top_logprobs": 2}),
        ({"use_beam_search": True}, {"beam_width": 1}),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"thinking_budget": 0}),
        ({"reasoning_effort": "none"}, {"thinking_budget": 0}),
        ({"thinking_token_budget": 9}, {"thinking_budget": 9}),
        ({"tools": [TOOL], "tool_choice": "none"}, {}),
        ({"tools": []}, {}),
        (
            {"user": "u", "metadata": {"a": "b"}, "service_tier": "auto", "store": False},
            {"cache_key": '[null,null,"u"]'},
        ),
        ({"cache_salt": "s", "logit_bias": {"7": 2}}, {"cache_salt": "s", "logit_bias": {7: 2}}),
        ({"logprobs": False, "audio": None, "modalities": ["text"]}, {}),
        ({"model": "org/scripted"}, {}),
        ({"model": "default", "stream_reasoning": True}, {}),
        ({"n_predict": 5}, {"max_tokens": 5}),
        ({"n_predict": -1, "max_tokens": -1}, {}),
        (
            {
                "structured_outputs": {
                    "regex": "a",
                    "disable_any_whitespace": False,
                    "disable_fallback": False,
                }
            },
            {
                "guided_decoding_guide_type": "regex",
                "guided_decoding_guide": "a",
                "allow_truncation": True,
            },
        ),
    ],
)
def test_settings_reach_the_wire(http, model, fields, inputs):
    assert chat(http, **fields).status_code == 200
    assert (
        model.requests[0].model_dump(
            exclude_none=True, exclude={"messages", "chat_template_kwargs"}
        )
        == inputs
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_jsno": SCHEMA}, "guided_jsno"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"return_token_ids": True}, "return_token_ids"),
        ({"logit_bias": [1]}, "logit_bias"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "warm"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_completion_tokens": 2**40}, "max_completion_tokens"),
        ({"ignore_eos": True, "regex": "a"}, "ignore_eos"),
        ({"ignore_eos": True, "tools": [TOOL]}, "ignore_eos"),
        ({"n": 129}, "n"),
        ({"stop": [1]}, "stop[0]"),
        ({"messages": []}, "messages"),
        ({"messages": HELLO * 10_001}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "messages[0].content[0].type",
        ),
        (
            {"messages": [*HELLO, {"role": "tool", "tool_call_id": "c9", "content": "1"}]},
            "messages[1].tool_call_id",
        ),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "text", "regex": "a"}}, "response_format.regex"),
        ({"structured_outputs": {}}, "structured_outputs"),
        ({"structured_outputs": {"structural_tag": "x"}}, "structured_outputs.structural_tag"),
        ({"structured_outputs": {"json": SCHEMA, "regex": "a"}}, "structured_outputs.regex"),
        ({"response_format": named(SCHEMA), "guided_regex": "a"}, "guided_regex"),
        ({"guided_decoding_guide": "a"}, "guided_decoding_guide"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": "function"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {**TOOL, "function": {"name": "g"}}}, "tool_choice"),
        ({"tools": [TOOL, TOOL]}, "tools"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tools": [{**TOOL, "function": {"name": 'f"'}}]}, "tools[0].function.name"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"continue_final_message": True}, "continue_final_message"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_field_is_refused_by_name(http, model, fields, param, stream):
    response = chat(http, stream=stream, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert error["type"] == "invalid_request_error"
    assert error["message"].startswith(f"{param}: ")
    assert not model.requests


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"temperature": NaN}', b'"\\ud800"', b"[" * 100_000]
)
def test_a_body_that_is_no_json_object_is_refused(http, body):
    response = http.post("/chat/completions", content=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "body")


@pytest.mark.parametrize(
    ("prompt", "expected"), [([1, 2], [[1, 2]]), ([[1], [2]], [[1], [2]]), (["1", [2]], ["1", [2]])]
)
def test_a_prompt_is_text_or_token_ids(http, model, prompt, expected):
    assert http.post("/completions", json={"prompt": prompt}).status_code == 200
    assert [request.input_ids or request.text_input for request in model.requests] == expected
    (batch_id,) = {request.batch_id for request in model.requests}
    assert bool(batch_id) == (len(expected) > 1)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("auto", None, True)),
        ({"tool_choice": "required", "parallel_tool_calls": False}, ("required", None, False)),
        ({"tool_choice": TOOL}, ("required", ["f"], False)),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "auto", "tools": [TOOL]},
                }
            },
            ("auto", ["f"], True),
        ),
    ],
)
def test_every_spelling_of_a_tool_choice(http, model, fields, expected):
    chat(http, tools=[TOOL], **fields)
    (request,) = model.requests
    assert (request.tool_choice, request.allowed_tools, request.parallel_tool_calls) == expected


def test_the_templates_variables_are_passed_on(http, model):
    chat(http, chat_template_kwargs={"persona": "x"}, reasoning_effort="low")
    variables = json.loads(model.requests[0].chat_template_kwargs)
    assert variables == {"persona": "x", "reasoning_effort": "low"}


def test_history_as_sdks_send_it_back(http, model):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    returned = {"content": None, "refusal": None, "annotations": [], "audio": None, "parsed": None}
    messages = [
        {"role": "user", "content": parts, "name": "ann"},
        {"role": "assistant", "tool_calls": [{**CALL, "index": 0}], "reasoning": "Hm", **returned},
        {"role": "tool", "tool_call_id": "c1", "content": "42"},
    ]
    assert chat(http, messages=messages).status_code == 200
    assert json.loads(model.requests[0].messages) == [
        {"role": "user", "content": "one\ntwo", "name": "ann"},
        {"role": "assistant", "content": "", "reasoning": "Hm", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "42"},
    ]


def test_a_final_message_can_be_continued(http, model):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    chat(http, messages=messages, continue_final_message=True, add_generation_prompt=False)
    (request,) = model.requests
    assert (json.loads(request.messages), request.reply_prefix) == (HELLO, "Well,")
