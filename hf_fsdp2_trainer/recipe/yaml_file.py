"""A recipe's file and its overrides, as nested dicts."""

import difflib
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, SequenceNode, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError

from ..runtime.errors import UserError

_MOST_BYTES = 1 << 20
_MOST_VALUES = 100_000
_MOST_LEVELS = 32
_TEXT_KEYS = {
    *("model.name", "model.revision", "model.chat_template", "data.system", "data.cache_dir"),
    *("training.output_dir", "training.run_name", "objective.reference"),
}
_RIVALS = {"data.batch_size": "batch_tokens", "data.batch_tokens": "batch_size"}


def bundled(kind: str) -> Path:
    """The `recipes` or `configs` folder, in a wheel or in a checkout."""
    package = Path(__file__).parents[1]
    return package / "_bundled" / kind if (package / "_bundled" / kind).is_dir() else package.parent / kind


def bundled_recipes() -> dict[str, Path]:
    paths = sorted(bundled("recipes").glob("*.yaml"), key=lambda path: ("quickstart" not in path.stem, path.stem))
    return {path.stem: path for path in paths}


def find(name: str) -> Path:
    path, known = Path(name).expanduser(), bundled_recipes()
    if path.is_file():
        return path
    if name.removesuffix(".yaml") in known:
        return known[name.removesuffix(".yaml")]
    raise UserError(
        f"There is no file {name}, and no bundled recipe of that name.{nearest(name, known)}\n"
        "`hf-fsdp2 recipes` lists the bundled ones."
    )


def nearest(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def parse(path: Path) -> Any:
    """YAML 1.2, in which `2e-5` is a number and `no` is a word."""
    try:
        return _parse(_text_of(path), str(path))
    except UserError:
        raise
    except (YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error)
        remedy = "Indent with spaces, and put quotes around text that has a colon or starts with a sign."
        if isinstance(error, DuplicateKeyError):
            remedy = "Keep one of the two."
        raise UserError(f"{path}{f', line {mark.line + 1}' if mark else ''}: {problem}.\n{remedy}") from None


def read(path: Path) -> dict[str, Any]:
    if not isinstance(values := parse(path), dict):
        raise UserError(f"{path} is not a recipe. It needs the sections model, data and training.")
    values = _lower_keys(values, path)
    return {key: _lower_keys(value, path) if isinstance(value, dict) else value for key, value in values.items()}


def _parse(text: str, where: str) -> Any:
    """A few lines of aliases can stand for more than memory holds, so they are counted before they are followed."""
    too_deep = f"{where} is nested deeper than the limit of {_MOST_LEVELS} levels, or has an alias to itself."
    try:
        pending = [(YAML(typ="safe", pure=True).compose(text), 0)]
    except RecursionError:
        raise UserError(too_deep) from None
    values = characters = 0
    while pending:
        node, level = pending.pop()
        if isinstance(node, MappingNode | SequenceNode):
            inner = node.value if isinstance(node, SequenceNode) else [each for pair in node.value for each in pair]
            pending += [(each, level + 1) for each in inner]
            values += len(inner)
        elif node is not None:
            characters += len(node.value)
        if level > _MOST_LEVELS:
            raise UserError(too_deep)
        if values > _MOST_VALUES or characters > _MOST_BYTES:
            raise UserError(
                f"{where}, with its aliases written out, is over the limit of {_MOST_VALUES:,} values or 1 MiB of text."
            )
    return YAML(typ="safe", pure=True).load(text)


def _text_of(path: Path) -> str:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise UserError(f"{path} is over 1 MiB, so it is not a recipe. Name data files in data.train.")
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}.") from None
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise UserError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None
    for number, content in enumerate(text.splitlines(), 1):  # What copying from a page or a chat leaves.
        if content.startswith("```"):
            raise UserError(f"{path}, line {number}: this is a Markdown code fence. Remove the line.")
        if re.match(r"\xa0| {0,2}[a-z_]+:\xa0", content):
            raise UserError(f"{path}, line {number}: YAML takes no non-breaking space here. Type a plain space.")
    return text


def _lower_keys(values: dict[Any, Any], path: Path) -> dict[str, Any]:
    lowered: dict[str, Any] = {}
    for key, value in values.items():
        if (name := str(key).strip().lower()) in lowered:
            raise UserError(f"{path}: the key {name} is there twice, in other letter case. Keep one.")
        lowered[name] = value
    return lowered


def override(values: dict[str, Any], overrides: Sequence[str]) -> None:
    for item in overrides:
        key, equals, text = item.partition("=")
        if not equals or not key:
            raise UserError(f"{item!r} is not an override. Write key=value, such as training.max_steps=10.")
        *parents, leaf = key.split(".")
        home = values
        for depth, parent in enumerate(parents, 1):
            if home.get(parent) is None:
                home[parent] = {}
            elif parents[:depth] in (["data", "train"], ["data", "eval"]) and isinstance(home[parent], str):
                home[parent] = {"path": home[parent]}
            elif parents[:depth] == ["objective"] and isinstance(home[parent], str):
                home[parent] = {"name": home[parent]}
            elif not isinstance(home[parent], dict):
                raise UserError(f"{item}: {'.'.join(parents[:depth])} has no keys of its own. Set it whole.")
            home[parent] = dict(home[parent])  # An alias may share it with another key.
            home = home[parent]
        home[leaf] = _value_of(key, text)
        if key in _RIVALS and home[leaf] is not None:
            home.pop(_RIVALS[key], None)


def _value_of(key: str, text: str) -> Any:
    try:
        value = _parse(text, f"the value of {key}")
    except (YAMLError, ValueError) as error:
        if isinstance(error, UserError) and key not in _TEXT_KEYS:
            raise
        if text.startswith(("[", "{")) and key not in _TEXT_KEYS:
            raise UserError(f"{key}={text}: the brackets or quotes don't match.") from None
        return text
    if text.startswith(("'", '"')) or text in ("", "null", "~"):
        return value
    # Unquoted text stays whole, although YAML would read a colon or a hash in it.
    is_text = key in _TEXT_KEYS or isinstance(value, str | None) or (isinstance(value, dict) and text[0] != "{")
    return text if is_text else value
