"""The known values of `format`: how the final check tests them, and what the masks allow."""

from collections.abc import Callable
from functools import cache

import jsonschema_rs

from jackstay.guides.grammar.expr import Expr
from jackstay.guides.grammar.regex_reader import read_regex
from jackstay.guides.translation import QUOTE

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_LOCAL_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,12}})?"
_TIME = rf"{_LOCAL_TIME}([Zz]|[+-]{_CLOCK})"
_DURATION_TIME = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_DURATION = rf"P((\d+D|\d+M(\d+D)?|\d+Y(\d+M(\d+D)?)?)({_DURATION_TIME})?|{_DURATION_TIME}|\d+W)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"


def _join_groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_IPV6 = "|".join(
    [
        f"{_GROUP}(:{_GROUP}){{7}}",
        f"::([fF]{{4}}:)?{_IPV4}",
        *(f"{_join_groups(before)}::{_join_groups(7 - before)}" for before in range(8)),
    ]
)
# Two hyphens in a row would mark a label as Punycode.
_LABEL = "[a-zA-Z0-9](-?[a-zA-Z0-9]){0,30}"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL}){{0,7}}"
_EMAIL = (
    rf"[\w!#$%&'*+/=?^`{{|}}~-](\.?[\w!#$%&'*+/=?^`{{|}}~-]){{0,31}}@{_LABEL}(\.{_LABEL}){{1,5}}"
)


def _spell_uri(letters: str, may_be_relative: bool) -> str:
    def one_of(more: str) -> str:
        return rf"([\w.~!$&'()*+,;={letters}{more}-]|%{_HEX}{{2}})"

    path = f"{one_of(':@/')}*"
    authority = rf"//({one_of(':')}*@)?{one_of('')}*(:\d*)?(/{path})?"
    absolute = rf"[a-zA-Z][a-zA-Z0-9+.-]*:({authority}|/?({one_of(':@')}{path})?)"
    relative = f"{authority}|/({one_of(':@')}{path})?|{one_of('@')}+(/{path})?|"
    start = f"({absolute}|{relative})" if may_be_relative else absolute
    return rf"{start}(\?{one_of(':@/?')}*)?(#{one_of(':@/?')}*)?"


_IRI_LETTERS = r"\u00a0-\ud7ff"
_POINTER = "(/([^/~]|~[01])*)*"
_VARIABLE = r"\w+(\*|:[1-9]\d{0,3})?"
_EXPRESSION = rf"\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}}"

# Each matches only valid values, and all but the oddest of those.
_MASKS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "hostname": _HOSTNAME,
    "idn-hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": _spell_uri("", may_be_relative=False),
    "uri-reference": _spell_uri("", may_be_relative=True),
    "iri": _spell_uri(_IRI_LETTERS, may_be_relative=False),
    "iri-reference": _spell_uri(_IRI_LETTERS, may_be_relative=True),
    "uri-template": rf"([!#$&(-;=?-\[\]_a-z~]|%{_HEX}{{2}}|{_EXPRESSION})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
}

# JSON Schema does not name these, so the mask is also the test. The uuids are Pydantic's, and the
# times without a zone are from OpenAPI's registry of formats.
_OWN_MASKS = {"time-local": _LOCAL_TIME, "date-time-local": f"{_DATE}[Tt]{_LOCAL_TIME}"} | {
    f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
    for n in (1, 3, 4, 5, 6, 7, 8)
}

KNOWN_FORMATS: dict[str, Callable[[str], bool]] = {
    name: jsonschema_rs.Draft202012Validator({"format": name}, validate_formats=True).is_valid
    for name in (*_MASKS, "regex")
}
"""Asserted in every draft, also those from before the format was named."""
KNOWN_FORMATS |= {
    name: jsonschema_rs.Draft202012Validator({"pattern": f"^{mask}$"}).is_valid
    for name, mask in _OWN_MASKS.items()
}
KNOWN_FORMATS[QUOTE] = bool
"""Without its source, all that is known of a quote is that it is not empty."""


@cache
def find_format_mask(name: str) -> Expr | None:
    mask = _MASKS.get(name) or _OWN_MASKS.get(name)
    return read_regex(mask).whole if mask else None
