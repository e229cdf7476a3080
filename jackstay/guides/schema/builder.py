"""From a schema to a grammar."""

import itertools
from collections.abc import Iterator
from functools import lru_cache
from json.encoder import encode_basestring
from typing import Any

from jackstay.errors import GuideError
from jackstay.guides.grammar.expr import NOTHING, Expr, Rule, alt, repeat, seq, text
from jackstay.guides.grammar.rules import prune
from jackstay.guides.grammar.writers import has_parametric_rules
from jackstay.guides.schema.arrays import COMMA, join_distinct, join_items
from jackstay.guides.schema.document import Document, Node
from jackstay.guides.schema.normalizer import Normalizer
from jackstay.guides.schema.objects import Member, ObjectBuilder
from jackstay.guides.schema.options import SchemaOptions
from jackstay.guides.schema.scalars import ScalarBuilder, spell
from jackstay.guides.schema.shape import ALL_TYPES, Nodes, Scalar, Shape
from jackstay.guides.schema.strings import Language, read_language
from jackstay.guides.translation import Keyword

_MAX_OVERLAPPING_PATTERNS = 4
_ANY_KEY = Language()
_LEAF_TYPES = ("string", "integer", "number", "boolean", "null")
_LEAF_KEYWORDS = frozenset(("type", "format", "minLength", "maxLength", "minimum", "maximum"))


class SchemaBuilder:
    def __init__(self, document: Document, options: SchemaOptions, scalars: ScalarBuilder) -> None:
        self._document = document
        self._extra_properties = options.extra_properties
        self._normalizer = Normalizer(document, invents_keys=options.extra_properties)
        self._scalars = scalars
        self._rules = self._scalars.rules
        self.unmasked = self._scalars.unmasked
        has_parameters = scalars.has_lexer and has_parametric_rules()
        self._objects = ObjectBuilder(options, has_parameters, self._rules, self.unmasked)
        self._values: dict[Nodes, Expr] = {}
        self._unbuilt: list[tuple[Rule, Shape, str]] = []

    def build(self) -> Expr:
        root = self._build_value((self._document.root,))
        # A queue, as references can lead deeper than the stack reaches.
        for rule, shape, place in self._unbuilt:
            rule.body = alt(
                self._build_array(shape, place) if "array" in shape.types else NOTHING,
                self._build_object(shape, place) if "object" in shape.types else NOTHING,
            )
        root = prune(root, self._rules)
        if root is NOTHING:
            raise GuideError(f"no value fits the schema at {self._find_culprit()}")
        return root

    def _build_value(self, nodes: Nodes) -> Expr:
        nodes = self._normalizer.simplify(nodes)
        if (value := self._values.get(nodes)) is None:
            value = self._values[nodes] = self._recall_leaf(nodes) or self._build_shapes(nodes)
        return value

    def _recall_leaf(self, nodes: Nodes) -> Expr | None:
        keywords = nodes[0].keywords if len(nodes) == 1 and self._scalars.has_lexer else {}
        is_leaf = keywords.get("type") in _LEAF_TYPES and _LEAF_KEYWORDS.issuperset(keywords)
        return _build_leaf(*keywords.items()) if is_leaf else None

    def _build_shapes(self, nodes: Nodes) -> Expr:
        place = nodes[0].place if nodes else "#"
        options = []
        for shape in map(self._imply_type, self._normalizer.normalize(nodes)):
            self.unmasked += [origin for types, origin in shape.unmasked if types & shape.types]
            if (scalars := self._scalars.build(shape, place)) is not NOTHING:
                options.append(scalars)
            if "array" in shape.types or "object" in shape.types:
                options.append(rule := Rule())
                self._rules.append(rule)
                self._unbuilt.append((rule, shape, place))
        return alt(*options)

    def _imply_type(self, shape: Shape) -> Shape:
        """Whoever lists properties or items and forgets `type` means an object or an array."""
        if self._extra_properties or shape.types != ALL_TYPES:
            return shape
        implied = {"array"} if shape.item_rules else set()
        if any(not rule.node.is_made for rule in shape.member_rules):
            implied.add("object")
        shape = shape.copy()
        shape.types = frozenset(implied) or ALL_TYPES
        return shape

    def _build_array(self, shape: Shape, place: str) -> Expr:
        num_placed = max((len(rule.prefix) for rule in shape.item_rules), default=0)
        rest = shape.find_item_schemas(num_placed)
        least, most = max(shape.min_items, bool(shape.contained)), shape.max_items
        contained, items = shape.contained, None
        if shape.unique_at and (most is None or most > 1):
            items = None if num_placed else self._build_distinct_items(rest, least, most)
            if items is None:
                self.unmasked.append(Keyword("uniqueItems", shape.unique_at))
        if not items and contained and (num_placed, least, most) == (0, 1, None):
            item, hit = self._build_value(rest), self._build_value((*rest, contained[0]))
            items = seq(repeat(seq(item, COMMA)), hit, repeat(seq(COMMA, item)))
            contained = contained[1:]
        if contained:
            self.unmasked.append(Keyword("contains", place))
        if items is None:
            prefix = [self._build_value(shape.find_item_schemas(i)) for i in range(num_placed)]
            items = join_items(prefix, self._build_value(rest), least, most)
        return seq(text("["), items, text("]"))

    def _build_distinct_items(self, nodes: Nodes, least: int, most: int | None) -> Expr | None:
        values: dict[Scalar, None] = {}
        for shape in self._normalizer.normalize(self._normalizer.simplify(nodes)):
            if shape.values is None:
                return None
            self.unmasked += [origin for _, origin in shape.unmasked]
            values.update(dict.fromkeys(self._scalars.list_values(shape)))
        if len(values) < least:
            return NOTHING
        rules = join_distinct([text(spell(value)) for value in values], least, most)
        self._rules += rules or ()
        return rules[0] if rules else None

    def _build_object(self, shape: Shape, place: str) -> Expr:
        keys, required = shape.list_keys(), set(shape.required)
        languages = self._list_key_languages(shape) if shape.key_schemas else [_ANY_KEY]
        names = [language.build_automaton() for language in languages if shape.key_schemas]
        members = []
        for key in keys:
            is_allowed = not shape.key_schemas or any(name.matches(key) for name in names)
            value = self._build_value(shape.find_member_schemas(key)) if is_allowed else NOTHING
            if value is not NOTHING or key in required:
                label = text(f"{encode_basestring(key)}: ")
                members.append(Member(seq(label, value), key in required))
        extra = alt(*self._list_extra_members(shape, keys, languages, place))

        least, most = shape.min_members, shape.max_members
        if extra is not NOTHING and least > len(required) + 1:
            # The masks would count a key that comes twice as two.
            self.unmasked.append(Keyword("minProperties", place))
        if most is not None and least > most:
            return NOTHING
        inside = self._objects.join(members, extra, least, most, place)
        return seq(text("{"), inside, text("}"))

    def _list_key_languages(self, shape: Shape) -> list[Language]:
        languages = []
        for name in self._normalizer.normalize(self._normalizer.simplify(shape.key_schemas)):
            if "string" in name.types:
                language, unmasked = read_language(name)
                self.unmasked += [*unmasked, *(origin for _, origin in name.unmasked)]
                languages.append(language)
        return languages

    def _list_extra_members(
        self, shape: Shape, keys: list[str], languages: list[Language], place: str
    ) -> Iterator[Expr]:
        """A member for each set of patterns that a key which is not named can match."""
        rules = shape.member_rules
        patterns = list(dict.fromkeys(regex for rule in rules for regex in rule.patterns))
        if any(regex.unmasked for regex in patterns):
            self.unmasked.append(Keyword("patternProperties", place))
        sizes = range(3 if len(patterns) <= _MAX_OVERLAPPING_PATTERNS else 2)
        for matched in (each for size in sizes for each in itertools.combinations(patterns, size)):
            if not matched and self._is_closed(shape, keys):
                continue
            nodes: list[Node] = []
            for rule in rules:
                own = [node for regex, (_, node) in rule.patterns.items() if regex in matched]
                nodes += own or ([rule.others] if rule.others else [])
            if (value := self._build_value(tuple(nodes))) is NOTHING:
                continue
            unmatched = [r.anywhere for r in patterns if r not in matched and not r.unmasked]
            for language in languages:
                narrowed = language.narrow(
                    tuple(regex.anywhere for regex in matched), (*unmatched, *map(text, keys))
                )
                origin = Keyword("patternProperties" if patterns else "properties", place)
                yield seq(self._scalars.build_string(narrowed, origin, suffix=": "), value)

    def _is_closed(self, shape: Shape, keys: list[str]) -> bool:
        """Whether the schema lists properties and is silent on others, and none are needed."""
        written = [rule for rule in shape.member_rules if not rule.node.is_made]
        return (
            not self._extra_properties
            and any(rule.properties for rule in written)
            and not any(rule.others for rule in written)
            and not shape.unevaluated
            and shape.min_members <= len(keys)
        )

    def _find_culprit(self) -> str:
        """Follow what an impossible value requires, down to the last impossible part."""
        trail = [self._normalizer.simplify((self._document.root,))]
        place = "#"
        while len(shapes := self._normalizer.normalize(trail[-1])) == 1:
            parts = [shapes[0].find_member_schemas(key) for key in shapes[0].required]
            parts += [shapes[0].find_item_schemas(0)] if shapes[0].min_items else []
            dead = (
                nodes for nodes in map(self._normalizer.simplify, parts) if self._is_dead(nodes)
            )
            if (nodes := next(dead, None)) is None or nodes in trail:
                break
            trail.append(nodes)
            place = nodes[0].place
        return place

    def _is_dead(self, nodes: Nodes) -> bool:
        value = self._values.get(nodes)
        return value is NOTHING or (isinstance(value, Rule) and value.body is NOTHING)


@lru_cache(maxsize=512)
def _build_leaf(*keywords: tuple[str, Any]) -> Expr | None:
    """Most parts of real schemas are the same few scalars. None if it is more than a lexeme."""
    document = Document(dict(keywords), 2020)
    builder = SchemaBuilder(document, SchemaOptions(), ScalarBuilder(has_lexer=True))
    leaf = builder._build_shapes((document.root,))
    return leaf if leaf.is_regular and not builder.unmasked else None
