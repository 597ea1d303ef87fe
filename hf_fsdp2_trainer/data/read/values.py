"""Single values as files have them, and the limits on one row."""

import datetime
import json
import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

from ..types import BadRow

MAX_ROW_CHARACTERS = 64 * 2**20
MAX_TEXT_CHARACTERS = 16 * 2**20
"""Less than a whole row, which can hold images. All of it is tokenised, to count what is cut."""
MAX_NESTING = 64
MAX_TURNS = 100_000

TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters."
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels."
PRINTED = (
    "This is how Python prints a list, as `to_csv` does. "
    'Save the data with `to_parquet`, or `to_json(orient="records", lines=True)`.'
)


class SpelledNumber(float):
    """A number that remembers its spelling, so that the answer 1.50 is not learned as 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text


class ClassIndex(int):
    """The index of a `datasets.ClassLabel`, which is learned as its name."""

    text: str


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if value != result[key]:
                raise BadRow(f'the key "{key}" appears twice, with different values.')
    return result


# Not strict: a tab or line break typed into a string has only one meaning.
DECODER = json.JSONDecoder(
    parse_float=SpelledNumber, parse_constant=SpelledNumber, object_pairs_hook=_unique, strict=False
)


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        boxes = [item for item in level if isinstance(item, (dict, list, tuple))]
        if not boxes:
            return
        level = [item for box in boxes for item in (box.values() if isinstance(box, dict) else box)]
    raise BadRow(TOO_DEEP)


def parse_json(text: str, what: str) -> Any:
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        near = excerpt(text[max(error.pos - 20, 0) : error.pos + 20])
        hint = f" {PRINTED}" if text.startswith(("[{'", "['")) else ""
        raise BadRow(f"{what} is not valid JSON: {problem} at character {error.pos + 1}, near {near}.{hint}") from None
    except BadRow:
        raise
    except ValueError:
        raise BadRow(f"{what} has a number with thousands of digits. Put it in quotes.") from None
    if text.count("{") + text.count("[") > MAX_NESTING:
        check_nesting(value)
    return value


def structured(value: Any, what: str) -> Any:
    """A list or object, which CSV cells and some data sets hold as a JSON string."""
    if isinstance(value, str):
        return parse_json(value, what)
    if isinstance(value, tuple):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: Any) -> bool:
    return is_null(value) or (isinstance(value, (str, list, tuple, dict)) and not value)


def key_of(name: Any) -> str:
    return str(name).strip().lower()


def fields_of(value: Any, what: str) -> dict[str, Any]:
    """An object's entries, with keys in lower case and nulls left out."""
    if not isinstance(value, (dict, Mapping)):
        raise BadRow(f"{what} is {kind_of(value)}, not an object with named fields.")
    fields: dict[str, Any] = {}
    for name, item in value.items():
        if not is_null(item):
            key = key_of(name)
            if key in fields:
                raise BadRow(f'{what} has "{key}" twice, in different spellings.')
            fields[key] = item
    return fields


def first_of(fields: dict[str, Any], *keys: str) -> Any:
    """The first of these keys' values that is filled, or else the first that is there."""
    values = [fields[key] for key in keys if key in fields]
    return values[0] if len(values) == 1 else min(values, key=is_blank, default=None)


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, (SpelledNumber, ClassIndex)):
        return value.text
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, (Real, Decimal, datetime.date)) and not is_null(value):
        return str(value)
    raise BadRow(f"{what} is {kind_of(value)}, not text.")


def kind_of(value: Any) -> str:
    if is_null(value):
        return "null"
    for kind, name in ((str, "a string"), (bool, "true or false"), (Real, "a number"), (list, "a list")):
        if isinstance(value, kind):
            return name
    return "an object" if isinstance(value, Mapping) else f"of type {type(value).__name__}"


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How far two sequences start alike."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def excerpt(value: Any, width: int = 60) -> str:
    text = str(value)
    return repr(text if len(text) <= width else text[:width] + "...")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size_of(value: Any) -> int:
    """Roughly, in bytes."""
    if isinstance(value, (str, bytes)):
        return len(value)
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    if isinstance(value, list):
        return 8 * len(value) if value and isinstance(value[0], int) else sum(map(size_of, value))
    return 3 * value.width * value.height if hasattr(value, "getbands") else 8  # A decoded PIL image.
