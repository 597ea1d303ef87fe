"""A recipe in the making, and an account of every key of the file that it is made from."""

import glob
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from pydantic import TypeAdapter, ValidationError

from ..recipe.other_trainers import RENAMED
from ..runtime.errors import UserError


class Draft:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe: dict[str, Any] = {}
        self.renamed: list[str] = []
        self.changed: list[str] = []
        self.dropped: list[str] = []
        self.unset: list[str] = []

    def set(self, key: str, value: Any) -> None:
        section, _, leaf = key.partition(".")
        self.recipe.setdefault(section, {})[leaf] = value

    def get(self, key: str) -> Any:
        section, _, leaf = key.partition(".")
        return self.recipe.get(section, {}).get(leaf)

    def find(self, name: str, *, upward: bool = False) -> str | None:
        """The whole path. A peer starts from the working directory, which may have been the file's or one above it."""
        name, beside = os.path.expanduser(name), self.path.absolute().parents
        for folder in (Path.cwd(), *beside[: None if upward else 1]):
            if os.path.exists(folder / name) or glob.glob(name, root_dir=folder):
                return os.path.normpath(folder / name)
        return None


class PeerKeys:
    """One mapping of the peer's file. A key leaves it when it is taken, so that `finish` sees what is left."""

    def __init__(self, draft: Draft, values: Mapping[Any, Any], prefix: str = "") -> None:
        self.draft, self._prefix = draft, prefix
        self.left = {str(key): value for key, value in values.items() if value not in (None, "", [], {})}
        self._given = set(self.left)
        draft.unset += [f"{prefix}{key}" for key in values if str(key) not in self.left]

    def within(self, name: str, values: Mapping[Any, Any]) -> "PeerKeys":
        return PeerKeys(self.draft, values, f"{self._prefix}{name}.")

    def take(self, key: str, kind: Any, default: Any = None) -> Any:
        if key not in self.left:
            return default
        value = self.left.pop(key)
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            self.refuse(key, f"{error.errors()[0]['msg'].removeprefix('Value error, ')}. It is {value!r:.80}.")

    def is_on(self, key: str, default: bool = False) -> bool:
        """For a switch. One that is off, as by default, needs no other account."""
        on = self.take(key, bool, default)
        if key in self._given and not on and not default:
            self._given.remove(key)
            self.draft.unset.append(f"{self._prefix}{key}")
        return on

    def names(self, key: str) -> list[str]:
        """A list, or one text with commas."""
        value = self.take(key, str | list[str], [])
        return [name.strip() for name in (value.split(",") if isinstance(value, str) else value) if name.strip()]

    def move(self, key: str, kind: Any, default: Any = None, *, to: str | None = None) -> Any:
        """Carry a value over. `default` is the peer's, where ours differs."""
        value, to = self.take(key, kind, default), to or RENAMED[key]
        if value is not None:
            self.draft.set(to, value)
            self.became(key, to)
        return value

    def became(self, key: str, ours: str) -> None:
        if key in self._given and key != ours.rpartition(".")[2]:
            self.draft.renamed.append(f"{self._prefix}{key} -> {ours}")

    def change(self, key: str, reason: str) -> None:
        if key in self._given:
            self.left.pop(key, None)
            self.draft.changed.append(f"{self._prefix}{key}: {reason}")

    def drop(self, key: str, reason: str) -> None:
        if key in self._given:
            self.left.pop(key, None)
            self.draft.dropped.append(f"{self._prefix}{key}: {reason}")

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise UserError(f"{self.draft.path}: {self._prefix}{key}: {reason}")

    def refuse_any(self, what: Mapping[str, str]) -> None:
        """For keys that ask for another kind of training. To drop one would train another model."""
        for key in what:
            if self.left.get(key):
                self.refuse(key, f"{what[key]} can't be done here. Remove the key to import the rest.")

    def finish(self, reasons: Mapping[str, str]) -> None:
        for key, value in list(self.left.items()):
            if value is False and key not in reasons:
                self.draft.unset.append(f"{self._prefix}{key}")
            else:
                self.drop(key, reasons.get(key, "It has no counterpart here."))
