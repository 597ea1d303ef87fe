"""Scores for answers that hold a number, JSON or tool calls. None says that the reference has no such thing."""

import json
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, NoReturn

# A dash after a word or a digit is no sign. A comma counts only between groups of three digits.
_NUMBER = re.compile(r"(?:(?<![\w)])[-−]\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
_OBJECT_START = re.compile(r'\{\s*["}]')
_NAMES, _ARGUMENTS = ("name", "tool_name"), ("arguments", "parameters", "args")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")


def _by_value(text: str) -> float | int:
    return int(number) if (number := float(text)).is_integer() else number


_DECODER = json.JSONDecoder(parse_constant=_refuse, parse_float=_by_value)


def last_number(answer: str, references: Sequence[str]) -> bool | None:
    wanted = {_last_number(reference) for reference in references} - {None}
    return _last_number(answer) in wanted if wanted else None


def _last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text)
    return Decimal(re.sub("[,$]", "", found[-1]).replace("−", "-")) if found else None


def valid_json(answer: str) -> bool:
    """An object or an array, with nothing around it: what a program that reads the answer could load."""
    try:
        return isinstance(_DECODER.decode(answer), dict | list)
    except (ValueError, RecursionError):
        return False


def tool_call_match(answer: str, references: Sequence[str], written_calls: str) -> bool | None:
    """`written_calls` are the reference's calls as the template writes them, if the row gave them as calls."""
    if wanted := [calls for reference in references if (calls := _json_calls(reference))]:
        return _json_calls(answer) in wanted
    if not written_calls:
        return None
    # The template has a syntax of its own. Text may come before the calls, but not another call.
    before, found, after = _canonical(answer).rpartition(calls_text := _canonical(written_calls))
    opening = re.match(r"\W*\w*", calls_text)
    in_a_word = re.fullmatch(r"\w\w", before[-1:] + calls_text[:1])
    return bool(found) and not (after or in_a_word or (opening and opening[0] in before))


def _objects(text: str) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """The outermost JSON objects, and where they start and end."""
    at = 0
    while start := _OBJECT_START.search(text, at):
        try:
            value, at = _DECODER.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            at = start.start() + 1
        else:
            yield start.start(), at, value


def _json_calls(text: str) -> list[str]:
    """Each call's name and arguments. Neither their order nor an id matters."""
    return sorted(call for _, _, value in _objects(text) for call in _calls_in(value))


def _calls_in(value: dict[str, Any]) -> Iterator[str]:
    if isinstance(value.get("function"), dict):
        value = value["function"]
    name, arguments = (next((value[key] for key in keys if key in value), None) for keys in (_NAMES, _ARGUMENTS))
    if isinstance(arguments, str) and valid_json(arguments):
        arguments = _DECODER.decode(arguments)
    if isinstance(name, str) and isinstance(arguments, dict):
        yield json.dumps([name, arguments], sort_keys=True)
    elif isinstance(listed := value.get("tool_calls"), list):
        yield from (call for each in listed if isinstance(each, dict) for call in _calls_in(each))


def _canonical(text: str) -> str:
    """With JSON in one spelling, and no white space beside punctuation."""

    def tight(part: str) -> str:
        return re.sub(r" (?=\W)|(?<=\W) ", "", " ".join(part.split()))

    parts, at = [], 0
    for start, end, value in _objects(text):
        parts += [tight(text[at:start]), json.dumps(value, sort_keys=True)]
        at = end
    return "".join([*parts, tight(text[at:])])
