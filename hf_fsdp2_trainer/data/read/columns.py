"""Which columns a row has, under our names, and which format they make."""

import difflib
import json
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from ...runtime.errors import UserError
from ..types import BadRow
from .pair_columns import SIDES, answer_columns, columns_for, unfolded
from .values import fields_of, is_blank, key_of

FORMATS = {
    "tokenised": ("input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks"),
    "messages": ("messages",),
    "ShareGPT": ("conversations",),
    "prompt and completion": ("prompt", "completion"),
    "Alpaca": ("instruction", "input", "output", "history"),
    "text": ("text",),
}
BESIDE_CHATS = ("system", "tools", "images", "videos", "reasoning", "chat_template_kwargs")
OURS = (*(name for names in FORMATS.values() for name in names), *BESIDE_CHATS, *SIDES)
SYNONYMS = {
    "image": "images",
    "video": "videos",
    "conversation": "conversations",
    "functions": "tools",
    "system_prompt": "system",
}
_QUESTIONS = ("prompt", "question", "query", "problem", "instruction", "input")
_ANSWERS = ("completion", "answer", "answers", "response", "solution", "output", "label", "target")
_ROW_NUMBERS = ("id", "idx", "index")
_FALSE = ("false", "0", "0.0")
# Some data sets say in a "reasoning" column whether, or how hard, the model thought.
_SWITCHES = ("true", "false", "on", "off", "yes", "no", "0", "1", "none", "low", "medium", "high")


def checked(columns: Any, setting: str) -> dict[str, str]:
    """A `columns` setting, with our names in their usual spelling."""
    if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in columns.values()):
        raise UserError(f"{setting} maps our names to the data's, such as {{prompt: question}}.")
    result = {}
    for typed, theirs in columns.items():
        ours = SYNONYMS.get(key_of(typed), key_of(typed))
        if ours not in OURS:
            if key_of(theirs) in (*OURS, *SYNONYMS):
                advice = f"Our name comes first: {{{theirs}: {typed}}}."
            elif near := difflib.get_close_matches(ours, OURS, n=1):
                advice = f'Did you mean "{near[0]}"?'
            else:
                advice = f"Ours are: {', '.join(OURS)}."
            raise UserError(f'{setting}: "{typed}" is not one of our column names. {advice}')
        result[ours] = theirs
    return result


def as_overrides(**columns: str) -> str:
    """A `columns` setting that can be pasted into a shell."""
    return " ".join(f"data.columns.{ours}={shlex.quote(theirs)}" for ours, theirs in columns.items())


def header_names(columns: Mapping[str, str]) -> frozenset[str]:
    """Names that show a line of a table to be its header."""
    return frozenset((*OURS, *SYNONYMS, *_QUESTIONS, *_ANSWERS, *map(key_of, columns.values())))


def listed(columns: Iterable[Any]) -> str:
    names = [f'"{str(name)[:40]}"' for name in columns]
    return ", ".join(names[:20]) + (", ..." if len(names) > 20 else "") if names else "(none)"


class Row:
    """A row's values by our names."""

    def __init__(self, raw: Any, columns: Mapping[str, str]) -> None:
        if isinstance(raw, list) and raw and isinstance(raw[0], dict):
            raw = {"messages": raw}
        self._raw = raw
        self._columns = columns
        self.fields = unfolded(fields_of(raw, "the row"), columns)
        """By the file's names, in lower case."""
        self._theirs = {ours: key_of(theirs) for ours, theirs in columns.items()}
        taken = set(self._theirs.values())
        for key in self.fields:
            ours = SYNONYMS.get(key, key)
            if key == "reasoning" and key_of(self.fields[key]) in _SWITCHES:
                continue
            if key not in taken and ours in OURS and (ours == key or ours not in self.fields):
                self._theirs.setdefault(ours, key)
        self.has_media = not is_blank(self.get("images")) or not is_blank(self.get("videos"))
        self._refuse_pair()
        self._refuse_bad_answer(taken)
        self.format = self._format()

    def get(self, ours: str) -> Any:
        return self.fields.get(self._theirs.get(ours, ""))

    def name(self, ours: str) -> str:
        """What the file calls a column."""
        return self._theirs.get(ours, ours)

    def need(self, ours: str) -> Any:
        value = self.get(ours)
        if not is_blank(value):
            return value
        name = self.name(ours)
        if name in map(key_of, self._raw):
            raise BadRow(f'"{name}" is empty.')
        raise BadRow(f'the row has no "{name}"; its columns are {listed(self._raw)}.{self._advice(ours)}')

    def unused(self) -> list[str]:
        if len(self.fields) == 1:
            return []
        chat = self.format not in ("text", "tokenised")
        used = {self._theirs.get(ours) for ours in (*FORMATS[self.format], *(BESIDE_CHATS if chat else ()))}
        return [key for key, value in self.fields.items() if key not in used and not is_blank(value)]

    def _refuse_pair(self) -> None:
        if (answers := answer_columns(self.fields, self._columns)) is None:
            return
        if any(key_of(theirs) in answers for ours, theirs in self._columns.items() if ours not in SIDES):
            return
        # Under their less common names, answers may be extra columns of a supervised row.
        if answers != SIDES and self._columns.keys().isdisjoint(SIDES) and self._has_one_answer():
            return
        chosen, rejected = answers
        columns = columns_for(chosen, self.fields, self._columns)
        if columns is None or (isinstance(self.fields.get(chosen), str) and "messages" not in columns):
            columns = self._columns_for(chosen, [*self.fields, *map(key_of, self._raw)]) or {"text": chosen}
        raise UnskippableRow(
            f'this is preference data ("{chosen}" and "{rejected}"). To learn from the pairs, set objective.name=dpo. '
            f"To learn the chosen answers alone, set {self._setting(columns)}."
        )

    def _has_one_answer(self) -> bool:
        if self.has_media and _first(_ANSWERS, self.fields):
            return True
        return not self._theirs.keys().isdisjoint(
            ("completion", "messages", "conversations", "output", "text", "input_ids")
        )

    def _refuse_bad_answer(self, taken: set[str]) -> None:
        verdicts = {key: key_of(self.fields[key]) for key in {"kto_tag", "label"} - taken if key in self.fields}
        has_answer = not self._theirs.keys().isdisjoint(("completion", "messages", "conversations", "output"))
        # Beside columns of other names, a label of 0 is more likely a class.
        bad_labels = _FALSE if "completion" in self.fields else ("false",) if has_answer else ()
        if verdicts.get("kto_tag") in _FALSE or verdicts.get("label") in bad_labels:
            raise UnskippableRow(
                "this is unpaired preference data (KTO), and the row is marked as a bad answer, which no "
                "objective here can use. Keep only the good rows, or rename a label that means something else."
            )

    def _format(self) -> str:
        for name, keys in FORMATS.items() if self._columns else ():
            if any(key in self._columns for key in keys if key not in ("input", "history", "labels")):
                return name
        for name, keys in FORMATS.items():
            if not is_blank(self.get(keys[0])) and (keys[0] != "prompt" or self._is_pair()):
                return name
        if self.has_media or self.fields.keys() - {*BESIDE_CHATS, *_ROW_NUMBERS} == {"question", "answer"}:
            # Visual question answering has no one pair of names, but also nothing else that it could mean.
            question, answer = _first(_QUESTIONS, self.fields), _first(_ANSWERS, self.fields)
            if question and answer:
                self._theirs |= {"prompt": question, "completion": answer}
                return "prompt and completion"
        present = set(map(key_of, self._raw))
        for name, keys in FORMATS.items():
            if keys[0] in present:
                return name
        raise BadRow(f"no known format has the columns {listed(self._raw)}.{self._advice(None)}")

    def _is_pair(self) -> bool:
        """Data sets often keep the prompt that a row was made from beside the row itself."""
        if "completion" in map(key_of, self._raw):
            return True
        return all(is_blank(self.get(key)) for key in ("instruction", "text", "images", "videos"))

    def _advice(self, missing: str | None) -> str:
        keys = [key_of(name) for name in self._raw][:200]
        if missing and missing in self._columns:
            near = difflib.get_close_matches(self.name(missing), keys, n=1)
            return f' Did you mean "{near[0]}" in data.columns?' if near else " Check data.columns."
        if (answer := _first(_ANSWERS, keys)) and (columns := self._columns_for(answer, keys)):
            return f" Set {self._setting(columns)}."
        for ours in [missing] if missing else [names[0] for names in FORMATS.values()]:
            if near := difflib.get_close_matches(ours, [key for key in keys if key not in OURS], n=1, cutoff=0.75):
                columns = self._columns_for(near[0], keys) if ours in ("completion", "output") else None
                return f' If "{near[0]}" means "{ours}", set {self._setting(columns or {ours: near[0]})}.'
        return " Name them in data.columns: {prompt: ..., completion: ...}, {messages: ...} or {text: ...}."

    def _columns_for(self, answer: str, keys: list[str]) -> dict[str, str] | None:
        """Names under which all that leads up to the answer is kept. Only Alpaca has an input and a history."""
        named = [self._theirs[ours] for ours in ("prompt", "instruction") if ours in self._columns]
        if not named and (chat := _first(("messages", "conversations", "conversation"), self.fields)):
            return {"prompt": chat, "completion": answer}
        if (question := _first((*named, "instruction", *_QUESTIONS), keys)) is None:
            return None
        others = (self.name("input"), "context", *(_QUESTIONS if question == "instruction" else ()))
        extra = _first((key for key in others if key != question), keys)
        if extra or self.name("history") in keys:
            return {"instruction": question, **({"input": extra} if extra else {}), "output": answer}
        return {"prompt": question, "completion": answer}

    def _setting(self, columns: dict[str, str]) -> str:
        """The user's own names for another format would win over these, so those are replaced."""
        others = {ours for names in FORMATS.values() for ours in names if ours not in ("input", "history", *columns)}
        if others.isdisjoint(self._columns):
            return as_overrides(**{ours: theirs for ours, theirs in columns.items() if ours != theirs})
        kept = {ours: theirs for ours, theirs in self._columns.items() if ours not in others}
        return f"data.columns={shlex.quote(json.dumps(kept | columns, ensure_ascii=False))}"


class UnskippableRow(BadRow):
    """Skipping the row would hide that the whole data set is the wrong one."""


def _first(names: Iterable[str], present: Iterable[str]) -> str | None:
    return next((name for name in names if name in present), None)
