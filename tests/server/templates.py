"""Small chat templates, each with the quirks of a family of real ones."""

from typing import NamedTuple

_OPEN = "<|im_start|>{{ m.role }}\n"
_CLOSE = "<|im_end|>\n"
_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_NAME, _ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_EACH = "{% for k, v in c.function.arguments.items() %}"


def chat(call="", *, guard="", head=_TOOLS, content="{{ m.content or '' }}", around=("", "")):
    calls = f"{{% for c in m.tool_calls %}}{call}{{% endfor %}}"
    calls = f"{{% if m.tool_calls %}}{around[0]}{calls}{around[1]}{{% endif %}}" if call else ""
    turn = f"{guard}{_OPEN}{content}{calls}{_CLOSE}"
    return f"{head}{{% for m in messages %}}{turn}{{% endfor %}}{_PROMPT}".replace(
        "\n", '{{ "\\n" }}'
    )


def refuse(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"


class Family(NamedTuple):
    template: str
    call: str
    """`weather(city="Oslo", days=3)` as its models write it."""
    second_call: str = ""
    """What follows for `time()` in the same turn."""
    special: tuple[str, ...] = ()


OSLO = '{"city": "Oslo", "days": 3}'
_OURS = (
    f'{{"function": "weather", "arguments": {OSLO}}}',
    '\n{"function": "time", "arguments": {}}',
)
_TAGGED_JSON = f'\n<tool_call>\n{{"name": "{_NAME}", "arguments": {_ARGUMENTS}}}\n</tool_call>'
_TAGGED_CALLS = (
    f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>',
    '\n<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>',
)
_NO_TURN_TAKING = "(m.role == 'user') != (loop.index0 % 2 == 0)"
_QUOTED = (
    "{% macro show(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v.items() %}{{ k }}:{{ show(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)

FAMILIES = {
    "knows no tools": Family(chat(head=""), *_OURS),
    "only mentions tools": Family(chat(head="{% if messages[0].tools %}Tools{% endif %}"), *_OURS),
    "shows tools and no calls": Family(chat(), *_OURS),
    "no system, strict turns": Family(chat(head="", guard=refuse(_NO_TURN_TAKING)), *_OURS),
    "JSON in tags": Family(chat(_TAGGED_JSON), *_TAGGED_CALLS),
    "one system message, first": Family(
        chat(_TAGGED_JSON, guard=refuse("m.role == 'system' and not loop.first")), *_TAGGED_CALLS
    ),
    "keeps the last system message only": Family(
        chat(
            _TAGGED_JSON,
            head=_TOOLS
            + "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}",
            content="{{ '' if m.role == 'system' else m.content }}",
        ),
        *_TAGGED_CALLS,
    ),
    "drops the system message after a result": Family(
        chat(
            _TAGGED_JSON,
            content="{{ '' if m.role == 'system' and messages[-1].role == 'tool' else m.content }}",
        ),
        *_TAGGED_CALLS,
    ),
    "needs every field of a tool": Family(
        chat(
            _TAGGED_JSON,
            head="{% for t in tools %}{{ t.function.name + t.function.description }}"
            "{% for k, p in t.function.parameters.properties.items() %}{{ k + p.description }}"
            "{% endfor %}{% endfor %}",
        ),
        *_TAGGED_CALLS,
    ),
    "bare JSON, one call a turn, no words": Family(
        chat(
            f'{{"name": "{_NAME}", "parameters": {_ARGUMENTS}}}',
            guard=refuse("'tool_calls' in m and m.tool_calls | length != 1"),
            content="{{ '' if m.tool_calls else m.content }}",
        ),
        f'{{"name": "weather", "parameters": {OSLO}}}',
    ),
    "a list after a special token, short ids": Family(
        chat(
            refuse("c.id | length != 9") + f'{{"name": "{_NAME}", "arguments": {_ARGUMENTS}, '
            '"id": "{{ c.id }}"}{{ "" if loop.last else ", " }}',
            around=("[CALLS][", "]"),
        ),
        f'[CALLS][{{"name": "weather", "arguments": {OSLO}, "id": "a1b2c3d4e"}}',
        ', {"name": "time", "arguments": {}, "id": "f5g6h7i8j"}]',
        ("[CALLS]",),
    ),
    "the name only in the id": Family(
        chat(f"<|call|>{{{{ c.id }}}}<|with|>{_ARGUMENTS}<|done|>"),
        f"<|call|>functions.weather:4<|with|>{OSLO}<|done|>",
        "<|call|>functions.time:5<|with|>{}<|done|>",
        ("<|call|>", "<|with|>", "<|done|>"),
    ),
    "arguments as text, no content, tools not shown": Family(
        chat(
            f"{{% if m.content is none %}}<|call|>{_NAME}:"
            "{{ c.function.arguments + '' }};{% endif %}",
            head="",
        ),
        f"<|call|>weather:{OSLO};",
        "<|call|>time:{};",
        ("<|call|>",),
    ),
    "a tag for each argument": Family(
        chat(
            f"\n<function={_NAME}>\n{_EACH}<parameter={{{{ k }}}}>\n{{{{ v }}}}\n</parameter>\n"
            "{% endfor %}</function>"
        ),
        "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
        "<parameter=days>\n3\n</parameter>\n</function>",
        "\n<function=time>\n</function>",
    ),
    "bare keys and a special quote": Family(
        chat(f"<|call|>{_NAME}{{{{ show(c.function.arguments) }}}}<|done|>", head=_QUOTED + _TOOLS),
        "<|call|>weather{city:<|q|>Oslo<|q|>,days:3}<|done|>",
        "<|call|>time{}<|done|>",
        ("<|call|>", "<|q|>", "<|done|>"),
    ),
    "Python": Family(
        chat(
            f"{_NAME}({_EACH}{{{{ k }}}}={{{{ v | tojson }}}}{{{{ '' if loop.last else ', ' }}}}"
            "{% endfor %}){{ '' if loop.last else ', ' }}",
            around=("<|call|>[", "]"),
        ),
        "<|call|>[weather(city='Oslo', days=3)",
        ", time()]",
        ("<|call|>",),
    ),
}
