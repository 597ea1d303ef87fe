"""What the ranks of a job compare before the first step. All of it is collective."""

import glob
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from datasets import Dataset
from datasets.features.features import require_decoding
from peft import PeftConfig

from ..checkpoint import identity
from ..models.names import unwrap
from ..models.source import Source
from ..parallel.sharded_model import ShardedModel
from ..recipe.marks import Mark, marked
from ..runtime.agreement import Content, require_same
from ..weights.model_files import CONFIG
from ..weights.pretrained import complete_files, open_file
from ..weights.stored import Stored, as_bytes

SAMPLE_BYTES = 64 * 2**20
"""What a rank reads of a model, or of one setting's files. Smaller ones are compared whole."""

_PACKAGES = ("hf-fsdp2-trainer", "torch", "transformers", "accelerate", "peft", "tokenizers")
_PATH_KEYS = ("path", "data_files", "data_dir")
_MOST_FILES = 256
_MOST_VALUES, _MOST_LEVELS = 8192, 8
"""Of one cell of a row."""
_SAME_ROWS = "Give every rank all the rows, in the same order: the trainer splits them. Seed any shuffle or split."
_SAME_FILES = "Put the same files on every node, or name a folder that all of them share."


def compare_settings(configs: dict[str, Any], peft_config: PeftConfig | None, save_every_minutes: float | None) -> None:
    """Before the mesh is made, which would hang on ranks that disagree about it."""

    def describe() -> dict[str, Any]:
        facts: dict[str, Any] = {f"the version of {name}": _version(name) for name in _PACKAGES}
        facts |= marked(configs, *set(Mark) - {Mark.PATH, Mark.LOCAL}) | {"save_every_minutes": save_every_minutes}
        facts |= identity.describe_adapter(peft_config) if peft_config else {}
        paths = marked(configs, Mark.PATH)
        return identity.as_json(facts) | dict(leaf for key in paths for leaf in _contents(key, paths[key]))

    require_same(describe, "Start every rank with the same command, recipe, files and packages.")


def _version(package: str) -> str | None:
    return next((each.version for each in distributions(name=package)), None)


def compare_rows(**datasets: Any) -> None:
    def describe() -> dict[str, Any]:
        described = (identity.describe_dataset(_without_media(datasets[name]), name, _outline) for name in datasets)
        return {key: fact for facts in described for key, fact in facts.items()}

    require_same(describe, _SAME_ROWS, only_shared=True)


def _without_media(rows: Any) -> Any:
    """Reading a row would decode them. That is slow, and fails on a file that training would skip or never open."""
    if not isinstance(rows, Dataset):
        return rows
    media = [name for name, kind in rows.features.items() if require_decoding(kind, ignore_decode_attribute=True)]
    return rows.remove_columns(media) if media else rows


def _outline(row: Any) -> list[list[Any]]:
    """The first values of each cell. A cell may hold an image's pixels, and a bad row may hold anything."""
    cells = [row[key] for key in sorted(row, key=str)] if isinstance(row, Mapping) else [row]
    return [list(itertools.islice(_values(cell, _MOST_LEVELS), _MOST_VALUES)) for cell in cells]


def _values(value: Any, levels: int) -> Iterator[Any]:
    if isinstance(value, np.ndarray | torch.Tensor):
        value = value.reshape(-1)[:_MOST_VALUES].tolist()
    elif isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        for each in value if levels else ():
            yield from _values(each, levels - 1)
    elif isinstance(value, str | int | float | np.number):
        yield value


def compare_built(sharded: ShardedModel, *, files: bool) -> None:
    """Before the weights are loaded, which would hang on ranks whose shapes differ."""
    model, source = sharded.model, sharded.source
    if files and source is not None:
        compare_files(getattr(unwrap(model), "name_or_path", source.name), source)

    def describe() -> dict[str, Any]:
        shapes = {f"the shape of {name}": list(weight.shape) for name, weight in model.named_parameters()}
        return identity.flattened(identity.as_json(identity.describe_built(model, None))) | shapes

    require_same(describe, "Build the same model on every rank.")


def compare_runs(describe: Callable[[], identity.Run]) -> None:
    """At the start of training, with whatever a script has changed since it built the trainer."""

    def facts() -> dict[str, Any]:
        run = describe()
        return identity.flattened(run["fixed"] | run["adjustable"])

    require_same(facts, f"Change all ranks alike. {_SAME_ROWS}")


def compare_files(name: str, source: Source | None) -> None:
    """The config and the weights that each rank will read, and those at its own `name` if that is another folder."""
    own = Path(name).expanduser().absolute()
    elsewhere = source is not None and own != source.folder and (own / CONFIG).is_file()

    def describe() -> dict[str, Any]:
        facts = _model_facts(source.folder) if source else {}
        if elsewhere:  # a fact that differs between the two folders differs from rank 0's in one of them
            facts |= {key: value for key, value in _model_facts(own).items() if value != facts.get(key)}
        return facts

    require_same(describe, _SAME_FILES, only_shared=True)


def _model_facts(folder: Path) -> dict[str, Any]:
    files = [file for file in complete_files(folder) if file.suffix == ".safetensors"]  # rank 0 alone reads others
    tensors = {key: each for file in files for key, each in open_file(file).items()}
    is_small = sum(each.nbytes for each in tensors.values()) <= SAMPLE_BYTES
    share = SAMPLE_BYTES // (1 if is_small else len(tensors))
    weights = {f"the weight {key}": Content(str(folder), _tensor_digest(each, share)) for key, each in tensors.items()}
    return identity.describe_config(folder) | weights


def _tensor_digest(tensor: Stored, budget: int) -> str:
    digest = xxhash.xxh3_64(f"{tensor.shape} {tensor.dtype}".encode())
    for start, stop in _runs(tensor.rows, budget * tensor.rows // tensor.nbytes) if tensor.nbytes else ():
        digest.update(as_bytes(tensor.read(start, stop)))
    return digest.hexdigest()


def _runs(length: int, most: int) -> list[tuple[int, int]]:
    """All of `length`, or else about `most` of it: from its start, its middle and its end."""
    if length <= most:
        return [(0, length)]
    size = max(most // 3, 1)
    return [(start, start + size) for start in (0, (length - size) // 2, length - size)]


def _contents(key: str, value: Any, *, is_path: bool = True) -> Iterator[tuple[str, Any]]:
    """A setting's leaves, with what is at those that name files."""
    if isinstance(value, list | tuple):
        for number, each in enumerate(value):
            yield from _contents(f"{key}[{number}]", each, is_path=is_path)
    elif isinstance(value, Mapping):
        for name, each in value.items():
            yield from _contents(f"{key}.{name}", each, is_path=name in _PATH_KEYS or key.endswith(_PATH_KEYS))
    elif is_path and isinstance(value, str | os.PathLike):
        path = os.path.expanduser(value)
        if key == "model.name" and Path(path, CONFIG).is_file():
            yield key, Content(path, "a model")  # `compare_files` names the weight that differs
        else:
            yield key, Content(path, _digest(os.path.join(path, "adapter_*") if key == "model.name" else path))
    else:
        yield key, identity.as_json(value)


def _digest(path: str) -> str | None:
    """Of a file, a glob or the files at the top of a folder."""
    pattern = os.path.join(glob.escape(path), "*") if os.path.isdir(path) else path
    names = [path] if os.path.isfile(path) else sorted(glob.glob(pattern, recursive=True))
    some = names[:: len(names) // _MOST_FILES + 1]
    files = [name for name in some if os.path.isfile(name) and os.access(name, os.R_OK)]
    digest = xxhash.xxh3_64(str(len(names)).encode())
    for name in files:
        digest.update(str(size := os.path.getsize(name)).encode())
        with open(name, "rb") as file:
            for start, stop in _runs(size, SAMPLE_BYTES // len(files)):
                digest.update(os.pread(file.fileno(), stop - start, start))
    return digest.hexdigest() if files else None
