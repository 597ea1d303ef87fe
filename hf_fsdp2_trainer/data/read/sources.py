"""`data.train` and `data.eval` to sources of raw rows."""

import codecs
import difflib
import glob
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ...recipe.constraints import Count, Positive
from ...recipe.data_config import FILE_KINDS
from ...runtime.errors import UserError
from . import columns as column_names
from .files import kind_of_file
from .row_sources import DataFile, DatasetRows, FileRows, FirstRows, RowSource
from .streamed import StreamedFromHub

_NUMBERS: dict[str, tuple[TypeAdapter[Any], str]] = {
    "weight": (TypeAdapter(Positive), "a number above 0"),
    "max_rows": (TypeAdapter(Count), "a whole number above 0"),
}
_KEYS = ("path", "name", "split", "data_files", "data_dir", "revision", "columns", "encoding", "tag", *_NUMBERS)
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "readme.md", "license.txt", "license.md")


def find_sources(value: Any, setting: str, columns: dict[str, str], streaming: bool = False) -> list[RowSource]:
    """With `streaming`, a Hub data set is not downloaded."""
    specs = list(value) if isinstance(value, (list, tuple)) else [value]
    if not specs:
        raise UserError(f"{setting} is an empty list. Name a file, a folder or a Hub data set.")
    tags_of(specs, setting)
    return [_SourceFinder(checked_source(spec, setting), setting, columns, streaming).find() for spec in specs]


def tags_of(value: Any, setting: str) -> list[str]:
    """Each source's tag, or an empty one."""
    specs = value if isinstance(value, (list, tuple)) else [value]
    tags = [checked_source(spec, setting).get("tag", "") for spec in specs]
    for tag in filter(None, tags):
        if setting != "data.eval":
            raise UserError(f"{setting}: tag is for the sets in data.eval, which it logs apart. Remove it.")
        if not re.fullmatch(r"[\w-]{1,64}", tag):
            raise UserError(f'{setting}: the tag "{tag:.80}" must be up to 64 letters, digits, _ or -.')
        if tags.count(tag) > 1:
            raise UserError(
                f'{setting}: two sets have the tag "{tag}". Give each its own. For one set of several files, use a '
                "glob, or {path: json, data_files: [a.jsonl, b.jsonl]}."
            )
    return tags


def checked_source(spec: Any, setting: str) -> dict[str, Any]:
    if isinstance(spec, (str, os.PathLike)):
        spec = {"path": spec}
    if not isinstance(spec, Mapping):
        raise UserError(f"{setting} must be a path, {{path, name, split}} or a list of these, not {spec!r}.")
    spec = {key: value for key, value in spec.items() if value is not None}
    for key, value in spec.items():
        if key not in _KEYS:
            near = difflib.get_close_matches(str(key), _KEYS, n=1)
            advice = f'Did you mean "{near[0]}"?' if near else f"The keys are: {', '.join(_KEYS)}."
            raise UserError(f'{setting} has the unknown key "{key}". {advice}')
        if key not in ("columns", "data_files", *_NUMBERS):
            if not isinstance(value, (str, os.PathLike)):
                raise UserError(f"{setting}: {key} must be text, not {value!r}.")
            spec[key] = os.fspath(value)
    if not spec.get("path"):
        raise UserError(f"{setting} has no path. Name a file, a folder or a Hub data set.")
    for key in sorted(_NUMBERS.keys() & spec.keys()):
        kind, wanted = _NUMBERS[key]
        try:
            spec[key] = kind.validate_python(spec[key])
        except ValidationError:
            raise UserError(
                f"{setting}: {key} of {spec['path']} must be {wanted}, not {spec[key]!r}. "
                "To leave a source out, take it off the list."
            ) from None
    if "weight" in spec and setting != "data.train":
        raise UserError(f"{setting}: weight is for the sources in data.train, which it mixes. Remove it.")
    try:
        codecs.lookup(spec.get("encoding", "utf-8"))
    except LookupError:
        raise UserError(f'{setting}: there is no encoding "{spec["encoding"]}". Try cp1252 or utf-8.') from None
    return spec


class _SourceFinder:
    def __init__(self, spec: dict[str, Any], setting: str, columns: dict[str, str], streaming: bool) -> None:
        self.spec = spec
        self.setting = setting
        self.path: str = spec["path"]
        self.columns = column_names.checked(spec["columns"], f"{setting}.columns") if "columns" in spec else columns
        self.split: str | None = spec.get("split")
        self.usual_splits = ("train",) if self.setting == "data.train" else ("validation", "test")
        self.streaming = streaming and "[" not in (self.split or "")
        if streaming and not self.streaming and setting == "data.train":
            raise UserError(
                f'{setting}: a stream can\'t be sliced as in "{self.split}", since its length is not known. '
                "To take its first rows, use max_rows."
            )

    def find(self) -> RowSource:
        source = FirstRows(self._whole(), self.spec["max_rows"]) if "max_rows" in self.spec else self._whole()
        source.weight = self.spec.get("weight")
        return source

    def _whole(self) -> RowSource:
        if self.path in FILE_KINDS and "data_files" in self.spec:
            return self._listed_files()
        found = _matches(self.path)
        if not found:
            if kind_of_file(Path(self.path)) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.path):
                raise self._missing(self.path)
            return self._loaded(self.path)
        if len(found) == 1 and found[0].is_dir():
            return self._folder(found[0])
        if extra := [key for key in ("name", "data_files", "data_dir", "revision") if key in self.spec]:
            raise UserError(f"{self.setting}: {extra[0]} has no meaning for the file {self.path}. Remove it.")
        return self._files(self._of_split(found, _common(found)) if self.split and len(found) > 1 else found)

    def _missing(self, pattern: str) -> UserError:
        if "://" in pattern:
            return UserError(f"{self.setting}: give a URL as {{path: json, data_files: {pattern}}}.")
        path = Path(pattern)
        siblings = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        near = difflib.get_close_matches(path.name, siblings, n=1, cutoff=0.75)
        return UserError(
            f"{self.setting}: no file matches {pattern}{'' if path.is_absolute() else f' in {Path.cwd()}'}."
            + (f" Did you mean {path.parent / near[0]}?" if near else "")
        )

    def _files(self, paths: list[Path], kind: str | None = None) -> FileRows:
        files = []
        for path in paths:
            own = kind_of_file(path)
            chosen = own if kind is None or (kind, own) == ("csv", "tsv") else kind
            if chosen is None:
                raise UserError(
                    f"{self.setting}: the name {path} does not say what kind of file it is. Use .jsonl, "
                    ".json, .csv, .tsv, .parquet, .arrow or .txt (save a spreadsheet as CSV UTF-8), "
                    f"or say it: {{path: json, data_files: {path}}}."
                )
            shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
            files.append(DataFile(path, chosen, str(shown)))
        if self.split and len(set(_split_names(self.split))) > 1:
            raise UserError(f'{self.setting}: give each split of "{self.split}" its own entry in a list.')
        return FileRows(files, self.columns, self.spec.get("encoding"), self.split)

    def _listed_files(self) -> RowSource:
        patterns = self.spec["data_files"]
        if isinstance(patterns, Mapping):
            patterns = patterns[self._choose_split(list(patterns))]
        patterns = [str(one) for one in (patterns if isinstance(patterns, (list, tuple)) else [patterns])]
        if not patterns or any("://" in pattern for pattern in patterns):
            return self._loaded(self.path)
        paths = []
        for pattern in patterns:
            pattern = os.path.join(self.spec.get("data_dir", ""), pattern)
            if not (found := _matches(pattern)):
                raise self._missing(pattern)
            paths += found
        # `datasets` calls any listed files "train", so their names count only where they differ.
        is_named = isinstance(self.spec["data_files"], Mapping)
        if self.split and not is_named and len(self._by_split(paths, _common(paths))) > 1:
            paths = self._of_split(paths, _common(paths))
        return self._files(paths, self.path)

    def _choose_split(self, present: list[str]) -> str:
        wanted = _split_names(self.split)[:1] if self.split else self.usual_splits
        for name in wanted:
            for spelling in (name, *next((words for words in _SPLIT_WORDS.values() if name == words[0]), ())):
                if spelling in present:
                    return spelling
        raise UserError(
            f'{self.setting}: {self.path} has no split "{wanted[0]}". It has: {", ".join(present)}. '
            f"Choose one: {{path: {self.path}, split: NAME}}."
        )

    def _folder(self, folder: Path) -> RowSource:
        try:
            if (folder / "dataset_dict.json").is_file():
                splits = json.loads((folder / "dataset_dict.json").read_text())["splits"]
                folder = folder / self._choose_split(splits)
            if (folder / "state.json").is_file():
                saved = json.loads((folder / "state.json").read_text())["_data_files"]
                return self._files([folder / entry["filename"] for entry in saved])
        except (KeyError, TypeError, IndexError, json.JSONDecodeError):
            raise UserError(f"{self.setting}: {folder} is not a whole save_to_disk folder.") from None
        paths = [path for path in _walk(folder) if kind_of_file(path) and path.name.lower() not in _NOT_DATA]
        is_media_folder = any(path.stem == "metadata" for path in paths)
        if is_media_folder or self.spec.keys() & {"name", "data_files", "data_dir"}:
            return self._loaded(str(folder))
        paths = [path for path in paths if kind_of_file(path) not in ("text", "txt")] or paths
        if not paths:
            raise UserError(f"{self.setting}: the folder {folder} has no JSON, CSV, Parquet, Arrow or text files.")
        return self._files(self._of_split(paths, folder))

    def _by_split(self, paths: list[Path], folder: Path) -> dict[str, list[Path]]:
        names = {word for words in _SPLIT_WORDS.values() for word in words}
        names |= set(_split_names(self.split or ""))
        splits: dict[str, list[Path]] = {}
        for path in paths:
            for name in sorted(names):
                if _full_split_name(name, os.path.relpath(path, folder)):
                    splits.setdefault(name, []).append(path)
        return splits

    def _of_split(self, paths: list[Path], folder: Path) -> list[Path]:
        """A folder that holds train and test files must not have both trained on."""
        if not (splits := self._by_split(paths, folder)):
            wanted = next(iter(_split_names(self.split or "")), "train")
            if wanted != "train" and not _full_split_name(wanted, folder.name):
                raise UserError(
                    f'{self.setting}: no file of {self.path} is named for the split "{wanted}". '
                    'Leave the split out, or slice all the files, as in "train[:10%]".'
                )
            return paths
        named = {path for files in splits.values() for path in files}
        if not self.split and (stray := [path for path in paths if path not in named]):
            raise UserError(
                f"{self.setting}: some files in {folder} are named for a split ({min(named).name}) and "
                f"some are not ({stray[0].name}). Choose with a split, or a glob such as "
                f"{folder / '*'}{stray[0].suffix}."
            )
        chosen = self._choose_split(list(splits))
        kinds: dict[str, list[Path]] = {}
        for path in splits[chosen]:
            kinds.setdefault(_full_split_name(chosen, os.path.relpath(path, folder)), []).append(path)
        if self.split and chosen.lower() in kinds:
            return kinds[chosen.lower()]
        if len(kinds) > 1:
            raise UserError(
                f'{self.setting}: {self.path} has several splits like "{chosen}": {", ".join(kinds)}. '
                f"Choose one: {{path: {self.path}, split: NAME}}. A glob with no split takes all its files."
            )
        return splits[chosen]

    def _loaded(self, path: str) -> RowSource:
        import datasets

        if "encoding" in self.spec:
            raise UserError(f"{self.setting}: encoding is for local files, and {path} is not one. Remove it.")
        options = {key: self.spec[key] for key in ("name", "data_files", "data_dir", "revision") if key in self.spec}
        try:
            loaded = datasets.load_dataset(path, split=self.split, streaming=self.streaming, **options)
        except Exception as error:  # It raises a dozen kinds, for faults of the name, the files or the network.
            is_missing = isinstance(error, datasets.exceptions.DatasetNotFoundError)
            cause = str(error if is_missing else error.__cause__ or error).strip()[:400] or type(error).__name__
            if os.path.exists(path) or path in FILE_KINDS or not isinstance(error, OSError):
                raise UserError(f"{self.setting}: {path} can't be loaded: {cause}") from None
            raise UserError(
                f"{self._missing(path)} It can't be loaded as a Hub data set either: {cause}\n"
                "For a private or gated one, run `hf auth login`."
            ) from None
        split = self.split or self._choose_split(list(loaded))
        rows = loaded if self.split else loaded[split]
        found = DatasetRows(f"{path} ({split})", self.columns, rows, Path(path) if os.path.isdir(path) else None)
        return StreamedFromHub(found) if self.streaming else found


def _matches(pattern: str) -> list[Path]:
    if os.path.exists(pattern := os.path.expanduser(pattern)):
        return [Path(pattern)]
    return sorted(filter(Path.is_file, map(Path, glob.glob(pattern, recursive=True))), key=_natural)


def _split_names(split: str) -> list[str]:
    return [name for part in split.split("+") if (name := part.partition("[")[0].strip())]


def _full_split_name(name: str, path: str) -> str:
    """`train_sft` for `train` in `data/train_sft-0.parquet`. Empty if the path does not have the name."""
    found = re.search(rf"(?<![a-z]){re.escape(name.lower())}(?![a-z])(?:_[a-z]+)*", path.lower())
    return found[0] if found else ""


def _common(paths: list[Path]) -> Path:
    return Path(os.path.commonpath([os.path.abspath(path.parent) for path in paths]))


def _walk(folder: Path) -> list[Path]:
    paths = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        paths += [Path(parent, name) for name in files if not name.startswith(".")]
    return sorted(paths, key=_natural)


def _natural(path: Path) -> list[Any]:
    """part-2 before part-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]
