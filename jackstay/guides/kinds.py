"""For each kind of guide: how it is parsed, checked, and written for a grammar engine."""

import json
import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from jackstay.errors import CheckFailedError, GuideError, SetupError
from jackstay.guides.grammar.automaton import Automaton, build_rules
from jackstay.guides.grammar.earley import find_mismatch
from jackstay.guides.grammar.ebnf_reader import read_ebnf
from jackstay.guides.grammar.expr import NOTHING, Expr, intersection, one_of, token
from jackstay.guides.grammar.lark_reader import rename_start, screen_lark
from jackstay.guides.grammar.regex_reader import read_regex
from jackstay.guides.grammar.rules import inline, prune
from jackstay.guides.grammar.writers import write_ebnf, write_lark
from jackstay.guides.limits import reserve_time
from jackstay.guides.openings import add_seam, take_detour
from jackstay.guides.patterns import Pattern
from jackstay.guides.schema.builder import SchemaBuilder
from jackstay.guides.schema.document import CONSTRAINTS, load_json
from jackstay.guides.schema.formats import KNOWN_FORMATS
from jackstay.guides.schema.options import SchemaOptions
from jackstay.guides.schema.quotes import QuoteSource
from jackstay.guides.schema.scalars import ScalarBuilder
from jackstay.guides.schema.validator import SchemaValidator, read_strings
from jackstay.guides.translation import (
    QUOTE,
    Detour,
    GrammarEngine,
    Keyword,
    Opening,
    Seam,
    Translation,
)
from jackstay.types import QuoteSpan

_INNER_START = "start_after_the_seam"


class Keywords(NamedTuple):
    used: tuple[Keyword, ...] = ()
    ignored: tuple[Keyword, ...] = ()


class ParsedGuide(ABC):
    has_quotes = False

    @abstractmethod
    def check(self, reply: str) -> None: ...

    @abstractmethod
    def translate(
        self, engine: GrammarEngine, as_text: bool = False, opening: Opening = "none"
    ) -> Translation:
        """With `as_text`, a runtime will compile the grammar under the engine's default limits."""

    def find_quotes(self, reply: str) -> list[QuoteSpan]:
        return []

    def list_keywords(self) -> Keywords:
        return Keywords()


def parse_guide(kind: str, source: str, options: SchemaOptions) -> ParsedGuide:
    match kind:
        case "json":
            return _Schema('{"type": ["object", "array"]}', SchemaOptions(extra_properties=True))
        case "json_schema":
            return _Schema(source, options)
        case "regex":
            return _Regex(source)
        case "choice":
            return _Choice(source)
        case "ebnf_grammar":
            return _Ebnf(source)
        case "lark":
            return _Lark(source)
    raise GuideError(f"unknown guide type {kind[:50]!r}")


def _write(
    root: Expr,
    engine: GrammarEngine,
    opening: Opening,
    is_json: bool = False,
    is_split: bool = False,
) -> Translation:
    seam: Seam = "none"
    if isinstance(opening, Detour):
        root = take_detour(root, opening, is_json)
    else:
        root, seam = add_seam(root, opening)
    grammar = write_lark(root, is_split) if engine == "llguidance" else write_ebnf(root)
    return Translation(grammar, is_split=is_split, seam=seam)


class _Schema(ParsedGuide):
    def __init__(self, source: str, options: SchemaOptions) -> None:
        self._source = None if options.quote_source is None else QuoteSource(options.quote_source)
        self._validator = SchemaValidator(source, self._source)
        self._options = options
        self.has_quotes = self._validator.has_quotes

    def check(self, reply: str) -> None:
        self._validator.check(reply)

    def translate(
        self, engine: GrammarEngine, as_text: bool = False, opening: Opening = "none"
    ) -> Translation:
        passages = self._choose_passages(engine, as_text)
        scalars = ScalarBuilder(engine == "llguidance", self._source, passages)
        builder = SchemaBuilder(self._validator.take_document(), self._options, scalars)
        written = _write(builder.build(), engine, opening, is_json=True)
        unmasked = tuple(dict.fromkeys(builder.unmasked))
        return written._replace(unmasked=unmasked, has_quotes=self.has_quotes)

    def find_quotes(self, reply: str) -> list[QuoteSpan]:
        return self._validator.find_quotes(reply)

    def _choose_passages(self, engine: GrammarEngine, as_text: bool) -> list[range] | None:
        """A source that is too long is left to the final check, until a reply has failed that."""
        if self._source and self._source.fits(engine, as_text):
            return [range(self._source.num_pieces)]
        if self._source and self._options.failed_reply is not None:
            return self._source.choose_passages(read_strings(self._options.failed_reply))
        return None

    def list_keywords(self) -> Keywords:
        used, ignored = [], []
        for node in self._validator.take_document().list_reachable():
            for key, value in node.schema.items() if isinstance(node.schema, dict) else ():
                if key == "format" and value == QUOTE:
                    used.append(Keyword(QUOTE, node.place))
                elif key == "format" and value not in KNOWN_FORMATS:
                    ignored.append(Keyword(f"format {value}", node.place))
                elif key in node.keywords:
                    used.append(Keyword("if" if key in ("then", "else") else key, node.place))
                elif key in CONSTRAINTS:
                    ignored.append(Keyword(key, node.place))
        return Keywords(tuple(used), tuple(ignored))


class _Regex(ParsedGuide):
    def __init__(self, source: str) -> None:
        self._regex = read_regex(source)
        lookaheads = self._regex.lookaheads
        self._includes = [self._regex.whole, *(expr for expr, wanted in lookaheads if wanted)]
        self._excludes = [expr for expr, wanted in lookaheads if not wanted]
        if self._regex.whole is NOTHING or (
            lookaheads and Automaton(self._includes, self._excludes).is_empty()
        ):
            raise GuideError("no text matches the regex")
        self._pattern = Pattern(self._regex, whole=True)

    def check(self, reply: str) -> None:
        if not self._pattern.is_in(reply):
            features = ", ".join(dict.fromkeys(self._regex.unmasked))
            hint = f", whose {features} the masks cannot enforce" if features else ""
            raise CheckFailedError(f"the text does not match the `regex`{hint}")

    def translate(
        self, engine: GrammarEngine, as_text: bool = False, opening: Opening = "none"
    ) -> Translation:
        root = self._regex.lookaheads and self._apply_lookaheads(engine)
        features = self._regex.unmasked[len(self._regex.lookaheads) if root else 0 :]
        unmasked = tuple(Keyword(feature, "regex") for feature in dict.fromkeys(features))
        return _write(root or token(self._regex.whole), engine, opening)._replace(unmasked=unmasked)

    def _apply_lookaheads(self, engine: GrammarEngine) -> Expr | None:
        if engine == "llguidance":
            return token(intersection(self._includes, self._excludes))
        machine = Automaton(self._includes, self._excludes)
        rules = build_rules(machine.start, machine.find_moves, machine.accepts, max_states=500)
        return prune(rules[0], rules) if rules else None


class _Choice(ParsedGuide):
    def __init__(self, source: str) -> None:
        options = load_json(source, "the choice")
        if not isinstance(options, list) or not options:
            raise GuideError('a choice is a JSON array of one option or more, as in ["yes", "no"]')
        for index, option in enumerate(options):
            if not isinstance(option, str):
                raise GuideError(f"option {index} is not a string: {json.dumps(option)[:50]}")
        self._options: dict[str, None] = dict.fromkeys(options)

    def check(self, reply: str) -> None:
        if reply not in self._options:
            raise CheckFailedError("the text is not an option of the `choice`")

    def translate(
        self, engine: GrammarEngine, as_text: bool = False, opening: Opening = "none"
    ) -> Translation:
        return _write(token(one_of(self._options)), engine, opening)


class _Ebnf(ParsedGuide):
    def __init__(self, source: str) -> None:
        self._root = read_ebnf(source)
        self._inlined = inline(self._root)

    def check(self, reply: str) -> None:
        if (position := find_mismatch(self._root, reply)) is not None:
            raise CheckFailedError(f"the text leaves the `grammar` at position {position}")

    def translate(
        self, engine: GrammarEngine, as_text: bool = False, opening: Opening = "none"
    ) -> Translation:
        if engine == "xgrammar":
            return _write(self._root, engine, opening)
        if self._inlined.is_regular:
            return _write(token(self._inlined), engine, opening)
        return _write(self._root, engine, opening, is_split=True)


class _Lark(ParsedGuide):
    """llguidance's dialect is defined by llguidance, so that is also the judge."""

    def __init__(self, source: str) -> None:
        if source.lstrip().startswith("{"):
            raise GuideError("this is JSON, not a Lark grammar; for a schema use json_schema")
        screen_lark(source)
        self._source = source

    def check(self, reply: str) -> None:
        if (position := self._find_mismatch(reply)) is not None:
            raise CheckFailedError(f"the text leaves the `grammar` at byte {position}")

    def translate(
        self, engine: GrammarEngine, as_text: bool = False, opening: Opening = "none"
    ) -> Translation:
        if isinstance(opening, Detour):
            raise GuideError("a Lark grammar cannot be taken up halfway")
        if opening == "none" or not (renamed := rename_start(self._source, _INNER_START)):
            return Translation(self._source)
        if opening == "required":
            return Translation(f'{renamed}\nstart: " " {_INNER_START}\n', seam=opening)
        reserve_time(math.inf)  # llguidance must compile the grammar to tell, so only in a worker.
        if self._find_mismatch(" ") != 0:
            return Translation(self._source)
        return Translation(f'{renamed}\nstart: " "? {_INNER_START}\n', seam=opening)

    def _find_mismatch(self, reply: str) -> int | None:
        try:
            from jackstay.guides.engines.llguidance import find_lark_mismatch
        except ImportError:
            raise SetupError("checking a Lark grammar needs: pip install llguidance") from None
        return find_lark_mismatch(self._source, reply)
