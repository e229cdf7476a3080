"""What `jackstay guide check` says of a compiled guide and of a sample text."""

import json
from collections import defaultdict
from typing import NamedTuple

from jackstay.errors import CheckFailedError
from jackstay.guides.compiled import CompiledGuide

_MAX_PLACES = 3
_CONTEXT_CHARS = 40


class Verdict(NamedTuple):
    is_passed: bool
    lines: list[str]


def describe_enforcement(compiled: CompiledGuide) -> list[str]:
    places = defaultdict(list)
    for keyword, place in compiled.unmasked:
        places[keyword].append(place)
    used, ignored = compiled.guide.parsed.list_keywords()
    masked = sorted({each.keyword for each in set(used) - set(compiled.unmasked)})
    everything = "the rest" if places else "everything"
    lines = [f"Enforced by the masks: {', '.join(masked) or everything}"]
    lines.append(f"Enforced only by the final check:{'' if places else ' nothing'}")
    for keyword, where in places.items():
        more = f" and {len(where) - _MAX_PLACES} more" if len(where) > _MAX_PLACES else ""
        lines.append(f"  {keyword} at {', '.join(where[:_MAX_PLACES])}{more}")
    if ignored:
        lines.append("Not enforced, as the schema's draft gives them no meaning there:")
        lines += [f"  {keyword} at {place}" for keyword, place in ignored]
    return lines


def judge_sample(compiled: CompiledGuide, sample: str) -> Verdict:
    lines = []
    if compiled.guide.kind in ("json", "json_schema") and (line := _respell(sample)) != sample:
        lines.append("The sample was put on one line, as replies are.")
        sample = line
    stop = compiled.find_mismatch(sample)
    if stop is None:
        lines.append("Masks: allow the sample")
    else:
        before = _show(sample[max(stop - _CONTEXT_CHARS, 0) : stop])
        reason = "stop" if stop < len(sample) else "want more"
        lines.append(f"Masks: {reason} at character {stop}")
        lines += [f"  {before}{_show(sample[stop:][:_CONTEXT_CHARS])}", f"  {' ' * len(before)}^"]
    try:
        compiled.guide.check(sample)
    except CheckFailedError as error:
        return Verdict(False, [*lines, f"Final check: {error}"])
    return Verdict(stop is None, [*lines, "Final check: passes"])


def _respell(sample: str) -> str:
    try:
        return json.dumps(json.loads(sample), ensure_ascii=False)
    except (ValueError, RecursionError):
        return sample


def _show(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
