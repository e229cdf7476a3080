"""Rewrites references, combinations and conditions into plain alternatives."""

from operator import attrgetter

from jackstay.guides.limits import tick
from jackstay.guides.schema.document import REFERENCES, Document, Node
from jackstay.guides.schema.keywords import (
    constrain,
    describe_value,
    read_members,
    spell_out_conditions,
)
from jackstay.guides.schema.negation import negate
from jackstay.guides.schema.shape import NUMBERS, Condition, Nodes, Scalar, Shape
from jackstay.guides.schema.unevaluated import limit_unevaluated
from jackstay.guides.translation import Keyword

_MAX_PRODUCT = 256
"""Two lists of alternatives are multiplied out only up to this size."""
_MAX_SPLITS_PER_SHAPE = 32
_MAX_SPLITS_PER_GUIDE = 256
"""How many alternatives conditions may add. Further conditions are left to the final check."""
_MAX_PROOF_DEPTH = 4
_CONDITIONALS = frozenset(("if", "dependencies", "dependentRequired", "dependentSchemas"))


class Normalizer:
    """Works one value at a time: members and items stay schemas until they are asked for."""

    def __init__(self, document: Document, invents_keys: bool) -> None:
        self._document = document
        self._invents_keys = invents_keys
        # A proof that two schemas share no value must see all that they allow.
        self._prover: Normalizer = self if invents_keys else Normalizer(document, True)
        self._shapes: dict[Nodes, list[Shape]] = {}
        self._proofs: dict[tuple[Nodes, Nodes, int], bool] = {}
        self._num_open = 0
        self._num_splits = 0

    def simplify(self, nodes: Nodes) -> Nodes:
        """Follow bare references and drop what says nothing, so that equal schemas meet."""
        if len(nodes) == 1 and nodes[0].keywords and "$ref" not in nodes[0].keywords:
            return nodes
        kept: dict[Node, None] = {}
        for node in nodes:
            followed = set()
            while len(node.keywords) == 1 and "$ref" in node.keywords and node not in followed:
                followed.add(node)
                node = self._document.resolve(node)
            if node.keywords or node.schema is False:
                kept[node] = None
        return tuple(kept)

    def normalize(self, nodes: Nodes) -> list[Shape]:
        if nodes not in self._shapes:
            self._num_open += 1
            shapes = [Shape()]
            for node in nodes:
                shapes = self._apply(shapes, node, ())
            shapes = [done for shape in shapes for done in self._settle(shape)]
            for shape in shapes:
                for owner in shape.unevaluated:
                    limit_unevaluated(shape, owner, self._document)
            self._shapes[nodes] = shapes
            self._num_open -= 1
        return self._shapes[nodes]

    def _apply(self, shapes: list[Shape], node: Node, trail: Nodes) -> list[Shape]:
        """Narrow the shapes, which are used up. `trail` holds the references being followed."""
        if node.schema is False or node in trail:
            return []
        for keyword in node.keywords:
            tick()
            if keyword in REFERENCES:
                target = self._document.resolve(node, keyword)
                is_dynamic = keyword == "$dynamicRef"
                if not (is_dynamic and self._document.is_overridable(node.keywords[keyword])):
                    shapes = self._apply(shapes, target, (*trail, node))
                for shape in shapes if keyword != "$ref" else ():
                    shape.leave_out(Keyword(keyword, node.place))
            elif keyword == "allOf":
                for part in node.children(keyword):
                    shapes = self._apply(shapes, part, trail)
            elif keyword in ("anyOf", "oneOf"):
                shapes = self._branch(shapes, node, keyword, trail)
            elif keyword in ("enum", "const"):
                shapes = self._enumerate(shapes, node, keyword)
            elif keyword == "not":
                for shape in shapes:
                    origin = Keyword(keyword, node.place)
                    shape.conditions += (Condition(origin, node.child(keyword), True),)
            elif keyword == "breaksAdditionalPropertiesOf":
                other = node.child(keyword)
                shapes = [new for shape in shapes for new in self._add_stray_key(shape, other)]
            else:
                for shape in shapes:
                    constrain(shape, node, keyword, self._document)
        if not _CONDITIONALS.isdisjoint(node.keywords):
            for keyword, condition in spell_out_conditions(node):
                for shape in shapes:
                    shape.conditions += (Condition(Keyword(keyword, node.place), condition),)
        return [shape for shape in shapes if shape.types]

    def _branch(self, shapes: list[Shape], node: Node, keyword: str, trail: Nodes) -> list[Shape]:
        origin, branches = Keyword(keyword, node.place), node.children(keyword)
        if len(shapes) > 1 and len(shapes) * len(branches) > _MAX_PRODUCT:
            for shape in shapes:
                shape.leave_out(origin)
            return shapes
        may_overlap = keyword == "oneOf" and not self._are_tagged(branches)
        rivals = [Condition(origin, branch, True) for branch in branches if may_overlap]
        results = []
        for index, branch in enumerate(branches):
            for shape in self._apply([shape.copy() for shape in shapes], branch, trail):
                shape.conditions += (*rivals[:index], *rivals[index + 1 :])
                if keyword == "oneOf" and self._document.has_unevaluated:
                    shape.failed_branches |= {*branches[:index], *branches[index + 1 :]}
                results.append(shape)
        return results

    def _enumerate(self, shapes: list[Shape], node: Node, keyword: str) -> list[Shape]:
        values = node.keywords[keyword] if keyword == "enum" else [node.keywords[keyword]]
        scalars = {Scalar.of(v): None for v in values if not isinstance(v, (dict, list))}
        results = []
        if compound := [describe_value(v) for v in values if isinstance(v, (dict, list))]:
            options = node.make(keyword, {"anyOf": compound})
            results = self._apply([shape.copy() for shape in shapes], options, ())
        for shape in shapes:
            known = shape.values
            shape.values = tuple(scalars if known is None else filter(scalars.__contains__, known))
            shape.types &= {value.type for value in shape.values}
        return shapes + results

    def _add_stray_key(self, shape: Shape, node: Node) -> list[Shape]:
        """The ways to hold a key that the `additionalProperties` of this node rejects."""
        rule = read_members(node, self._document)
        assert rule.others is not None
        results = []
        for key in shape.list_keys():
            if not rule.find_schemas(key):
                stray = {"required": [key], "properties": {key: rule.others.negation}}
                results += self._apply([shape.copy()], node.make(("stray", key), stray), ())
        is_sealed = any(
            not own.patterns and own.others and own.others.schema is False
            for own in shape.member_rules
        )
        if results or is_sealed or (shape.member_rules and not self._invents_keys):
            return results
        shape.leave_out(Keyword("additionalProperties", node.place))
        return [shape]

    def _settle(self, start: Shape) -> list[Shape]:
        """Apply the conditions of a shape, as far as that does not split it too often."""
        if not start.conditions:
            return [start]
        settled: list[Shape] = []
        unsettled = [start]
        while unsettled:
            tick()
            shape = unsettled.pop()
            # What adds keys goes first, as a negation looks at which keys there are.
            waiting = iter(sorted(shape.conditions, key=attrgetter("is_negated")))
            condition = next((each for each in waiting if not self._is_met(shape, each)), None)
            shape.conditions = tuple(waiting)
            if condition is None:
                settled.append(shape)
                continue
            shape.met |= {condition}
            has_room = self._num_splits < _MAX_SPLITS_PER_GUIDE
            splits = self._split(shape, condition) if has_room else []
            self._num_splits += max(len(splits) - 1, 0)
            if not has_room or len(settled) + len(unsettled) + len(splits) > _MAX_SPLITS_PER_SHAPE:
                shape.leave_out(condition.origin)
                splits = [shape]
            unsettled += reversed(splits)
        return settled

    def _is_met(self, shape: Shape, condition: Condition) -> bool:
        return condition in shape.met or (
            condition.is_negated
            and all(self._are_disjoint(shape, rival) for rival in self._look_at((condition.node,)))
        )

    def _split(self, shape: Shape, condition: Condition) -> list[Shape]:
        node = negate(condition.node, self._document) if condition.is_negated else condition.node
        splits = self._apply([shape.copy()], node, ())
        splits = [split for split in splits if not self._are_disjoint(split, Shape())]
        if condition.is_negated and not self._invents_keys:
            known = set(shape.list_keys())
            return [split for split in splits if known.issuperset(split.required)] or splits
        return splits

    def _look_at(self, nodes: Nodes) -> list[Shape]:
        """Shapes that cover all that these schemas allow. Proofs nest, so this may give up."""
        nodes = self.simplify(nodes)
        if nodes not in self._prover._shapes and self._prover._num_open > _MAX_PROOF_DEPTH:
            return [Shape()]
        return self._prover.normalize(nodes)

    def _are_tagged(self, branches: list[Node]) -> bool:
        """Whether constants tell the branches apart, which spares comparing each pair."""
        alternatives = [self._look_at((branch,)) for branch in branches]
        shapes = [shape for each in alternatives for shape in each]
        if shapes and all(shape.types == {"object"} for shape in shapes):
            return any(
                all(key in shape.required for shape in shapes)
                and _have_distinct_values(
                    [
                        tag
                        for shape in shapes
                        for tag in self._look_at(shape.find_member_schemas(key))
                    ]
                )
                for key in shapes[0].required
            )
        return _have_distinct_values(shapes)

    def _are_disjoint(self, left: Shape, right: Shape, depth: int = 0) -> bool:
        """True only if no value has both shapes."""
        tick()
        types = left.types & right.types
        for one, other in ((left, right), (right, left)):
            if types and one.values is not None:
                values = set(one.list_values()) - other.excluded
                if other.values is not None:
                    values.intersection_update(other.values)
                types &= {value.type for value in values}
            if one.low and other.high and one.low.value > other.high.value:
                types -= NUMBERS
        if types != {"object"} or depth > _MAX_PROOF_DEPTH:
            return not types
        for key in dict.fromkeys([*left.required, *right.required]):
            question = (left.find_member_schemas(key), right.find_member_schemas(key), depth)
            if (answer := self._proofs.get(question)) is None:
                answer = all(
                    self._are_disjoint(one, other, depth + 1)
                    for one in self._look_at(question[0])
                    for other in self._look_at(question[1])
                )
                if answer or self._prover._num_open <= _MAX_PROOF_DEPTH:
                    self._proofs[question] = answer
            if answer:
                return True
        return False


def _have_distinct_values(shapes: list[Shape]) -> bool:
    values = [value for shape in shapes for value in shape.values or ()]
    return all(shape.values for shape in shapes) and len(set(values)) == len(values)
