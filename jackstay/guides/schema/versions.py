"""Which version (draft) of JSON Schema to read a schema in, as real schemas often mix them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from jackstay.errors import GuideError
from jackstay.guides.grammar.regex_reader import read_regex
from jackstay.guides.schema.document import CONSTRAINTS_OF, DRAFTS, Document, Node, find_draft
from jackstay.guides.schema.formats import KNOWN_FORMATS

_ANNOTATIONS = {
    **dict.fromkeys(("title", "description", "$comment"), str),
    **dict.fromkeys(("deprecated", "readOnly", "writeOnly"), bool),
    "examples": list,
}


def list_candidate_drafts(schema: Any) -> Iterator[int]:
    """The drafts to try, with the schema mended in place when they have all failed."""
    drafts = sorted(DRAFTS.values(), reverse=True)
    if declared := find_draft(schema):
        # Drafts 4 to 7 mean the same by what they share, and real schemas mix them.
        drafts = [declared, *(each for each in (7, 6, 4) if declared <= 7 and each != declared)]
    if isinstance(schema, dict):
        schema.pop("$schema", None)
    yield from drafts
    if isinstance(schema, dict) and _mend(list(Document(schema, drafts[0]).root.walk())):
        yield from drafts


def loses_keywords(node: Node, meant: int) -> bool:
    """Whether the node ignores a constraint that the draft which was meant enforces."""
    if not isinstance(node.schema, dict) or (meant <= 7 and "$ref" in node.schema):
        return False
    return bool(CONSTRAINTS_OF[meant].intersection(node.schema).difference(node.keywords))


def _mend(nodes: list[Node]) -> bool:
    """Undo slips that other validators put up with. True if there were any."""
    num_mended = 0
    for node in nodes:
        for key, kind in _ANNOTATIONS.items():
            if key in node.schema and not isinstance(node.schema[key], kind):
                del node.schema[key]
                num_mended += 1
        # Draft 4's way to open a bound, which OpenAPI 3.0 kept.
        for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if node.draft > 4 and isinstance(node.schema.get(flag), bool) and bound in node.schema:
                if node.schema.pop(flag):
                    node.schema[flag] = node.schema.pop(bound)
                num_mended += 1
        # Tools that bundle schemas often leave an id on each part, and still refer from the root.
        for key in ("id", "$id") if node is not nodes[0] else ():
            if isinstance(node.schema.get(key), str) and not node.schema[key].startswith("#"):
                del node.schema[key]
                num_mended += 1
        # The library refuses needless escapes and the like, which `pattern` never shows it.
        patterns = node.schema.get("patternProperties")
        for source in list(patterns) if isinstance(patterns, dict) else ():
            if not KNOWN_FORMATS["regex"](source):
                with suppress(GuideError):
                    plain = read_regex(source).plain.replace(r"(?:\A)", "^").replace(r"(?:\z)", "$")
                    patterns[plain] = patterns.pop(source)
                    num_mended += 1
    return num_mended > 0
