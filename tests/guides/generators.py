"""Random schemas, values, regexes and grammars, from small alphabets so that they collide."""

KEYS = ["a", "b", "ab", 'q"']
STRINGS = ["", "a", "b", "ab", "ba", "abc", "a\n", 'q"', "é", "10"]
NUMBERS = [-11, -2.5, -1, 0, 0.25, 0.5, 1, 2, 3, 6, 10, 10.5, 12, 100]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = ["^a", "b$", "^[a-c]+$", "a|q", r"^\d*$", r"^.\s?$", "^(?!ab)[a-z]*$", "(?<!b)a"]


def make_value(rng, depth=2):
    kind = rng.choice(TYPES + ["object"] * 2 if depth else TYPES[:5])
    if kind == "array":
        return [make_value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    if kind == "object":
        return {key: make_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randint(0, 3))}
    return rng.choice(
        {"null": [None], "boolean": [True, False], "string": STRINGS}.get(kind, NUMBERS)
    )


def make_schema(rng):
    schema = _make_schema(rng, 3, ["#/$defs/shared"])
    return {"allOf": [schema], "$defs": {"shared": _make_schema(rng, 1, [])}}


def _make_schema(rng, depth, references):
    if rng.random() < 0.05:
        return rng.random() < 0.6

    def part():
        return _make_schema(rng, depth - 1, references)

    def some(make, most=3):
        return [make() for _ in range(rng.randint(1, most))]

    def keys():
        return rng.sample(KEYS, rng.randint(1, 2))

    def count():
        return rng.randint(0, 3)

    def member():
        return {"$ref": "#"} if references and rng.random() < 0.1 else part()

    groups = {
        "number": {
            **dict.fromkeys(
                ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"],
                lambda: rng.choice(NUMBERS),
            ),
            "multipleOf": lambda: rng.choice([0.25, 0.5, 2, 3]),
        },
        "string": {"minLength": count, "maxLength": count, "pattern": lambda: rng.choice(PATTERNS)},
        "array": {"minItems": count, "maxItems": count, "uniqueItems": lambda: True},
        "object": {"required": keys, "minProperties": count, "maxProperties": count},
    }
    general = {
        "enum": lambda: some(lambda: make_value(rng, 1), 4),
        "const": lambda: make_value(rng),
    }
    if references:
        general["$ref"] = lambda: rng.choice(references)
    if depth:
        groups["array"] |= {"items": member, "prefixItems": lambda: some(part, 2), "contains": part}
        groups["object"] |= {
            "properties": lambda: {key: member() for key in keys()},
            "additionalProperties": part,
            "unevaluatedProperties": part,
            "patternProperties": lambda: {rng.choice(PATTERNS[:6]): part()},
            "propertyNames": lambda: {"pattern": rng.choice(PATTERNS)},
            "dependentRequired": lambda: {rng.choice(KEYS): keys()},
            "dependentSchemas": lambda: {rng.choice(KEYS): part()},
        }
        general |= dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: some(part))
        general |= {"not": part, "if": part}
    kind = rng.choice([*groups, "object"])
    schema = {}
    if rng.random() < 0.6:
        schema["type"] = kind if rng.random() < 0.6 else rng.sample(TYPES, 2)
    for table, most in ((groups[kind], 3), (general, 1)):
        for keyword in rng.sample(sorted(table), rng.randint(0, most)):
            schema[keyword] = table[keyword]()
    if "if" in schema:
        schema |= {branch: part() for branch in ("then", "else") if rng.random() < 0.7}
    return schema


def make_regex(rng, depth=3):
    """In the syntax of Python's `re`."""
    roll = rng.random()
    if not depth or roll < 0.25:
        atoms = ["a", "b", "ab", "é", r"\d", r"\W", r"\s", "[^a]", "[a-c1]", ".", r"\.", "[à-锅]"]
        return rng.choice([*atoms, "^", r"\Z", ""])
    parts = [make_regex(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    if roll < 0.55:
        return "".join(parts)
    if roll < 0.75:
        return f"({'|'.join(parts)})"
    if roll < 0.8:
        return f"(?{rng.choice('=!')}{parts[0]})"
    return f"(?:{parts[0]}){rng.choice(['*', '+', '?', '{2}', '{1,3}', '{2,}', '*?'])}"


def make_ebnf(rng):
    def expression(depth):
        roll = rng.random()
        if not depth or roll < 0.3:
            return rng.choice(['"a"', '"b"', '"ab"', '""', "[ab]", "root", "x", "y"])
        parts = [expression(depth - 1) for _ in range(rng.randint(1, 3))]
        if roll < 0.85:
            return f"({rng.choice([' ', ' | ']).join(parts)})"
        return f"({parts[0]}){rng.choice(['*', '+', '?', '{2}', '{0,2}'])}"

    return "\n".join(f"{name} ::= {expression(2)} | {expression(1)}" for name in ("root", "x", "y"))


def to_lark(ebnf):
    """One of `make_ebnf`, in Lark's spelling."""
    return ebnf.replace(" ::=", ":").replace("root", "start").replace("[ab]", "/[ab]/")


def mutate(rng, source, alphabet):
    chars = list(source)
    for _ in range(rng.randint(1, 4)):
        position = rng.randint(0, len(chars))
        chars[position : position + rng.randint(0, 2)] = rng.choices(alphabet, k=rng.randint(0, 2))
    return "".join(chars)
