"""Reading a checkpoint. docs/checkpoints.md describes the format, which every later release must read."""

import json
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

from ..runtime import ranks
from ..runtime.errors import UserError
from ..weights.stored import Stored, checksum, joined, open_safetensors
from .shard_index import INDEX, indexed_tensors

FORMAT_VERSION = 2
"""The newest. Its pieces may be boxes. A checkpoint whose pieces are all whole rows is written as format 1."""
MANIFEST, RUN, STATE, TRAINER_STATE = "manifest.json", "run.json", "state.json", "trainer_state.json"
MODEL_FILES = "model"
WEIGHTS, OPTIMIZER, RANDOM, RANDOM_AHEAD = "weights/", "optimizer/", "random/", "random_ahead/"

# The names that torch.distributed.checkpoint.HuggingFaceStorageReader looks for.
SHARDING_INFO, OFFSETS = "DCP_SHARDING_INFO", "saved_offsets"

_STOCK_FILES = ("training_args.bin", "optimizer.pt", "scheduler.pt", "model*.safetensors", "adapter_model.*")


class Damaged(UserError):
    """A checkpoint is not as it was written."""


def is_stock_checkpoint(folder: Path) -> bool:
    found = any(next(folder.glob(pattern), None) for pattern in _STOCK_FILES)
    return found and not (folder / MANIFEST).exists()


class Checkpoint:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)

    def _damaged(self, reason: str) -> Damaged:
        return Damaged(f"{self.folder} is damaged: {reason}.")

    @cached_property
    def files(self) -> dict[str, tuple[int, str]]:
        """From the manifest: each file's size and checksum."""
        if is_stock_checkpoint(self.folder):
            raise UserError(
                f"{self.folder} was not written by this trainer, so its optimizer state can't be resumed.\n"
                "To go on from its weights, give it as the model."
            )
        try:
            manifest = json.loads((self.folder / MANIFEST).read_bytes())
            self._check_version(manifest)
            files = {name: (entry["size"], entry["xxh3_64"]) for name, entry in manifest["files"].items()}
        except UserError:
            raise
        except FileNotFoundError:
            raise self._damaged(f"{MANIFEST} is missing") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise self._damaged(f"{MANIFEST} can't be read") from None
        outside = any(Path(name).is_absolute() or ".." in Path(name).parts for name in files)
        if outside or not {RUN, STATE, TRAINER_STATE} <= files.keys():
            raise self._damaged(f"{MANIFEST} lists the wrong files")
        return files

    def _check_version(self, manifest: dict[str, Any]) -> None:
        """No checksum covers the manifest's own number. So a later format repeats it in run.json."""
        version = manifest["format_version"]
        if type(version) is int and 1 <= version <= FORMAT_VERSION:
            return
        later = type(version) is int and version > FORMAT_VERSION
        if later and (RUN not in manifest.get("files", ()) or self.run.get("format_version", 1) == version):
            raise UserError(
                f"{self.folder} has format version {version}, and this release reads up to {FORMAT_VERSION}.\n"
                "Upgrade hf-fsdp2-trainer."
            )
        raise self._damaged(f"{MANIFEST} says format version {version!r}, which its other files do not have")

    def verify(self) -> None:
        """Check every file against the manifest. The ranks share the reading. Collective."""

        def check() -> None:
            for name in sorted(self.files)[ranks.rank() :: ranks.world_size()]:
                path, (size, digest) = self.folder / name, self.files[name]
                if not path.is_file():
                    raise self._damaged(f"{name} is missing")
                if path.stat().st_size != size:
                    raise self._damaged(f"{name} has {path.stat().st_size} bytes, not {size}")
                if checksum(path) != digest:
                    raise self._damaged(f"{name} does not match its checksum")

        if not all(seen := ranks.gather(self.folder.is_dir())):
            raise UserError(f"rank {seen.index(False)} can't see {self.folder}. Put it on a shared file system.")
        try:
            ranks.together(check)
        except PermissionError as error:
            raise UserError(f"{error.filename} can't be read: {error.strerror}.") from None
        except OSError as error:
            raise self._damaged(f"reading it fails ({error.strerror})") from None

    @cached_property
    def run(self) -> dict[str, Any]:
        """What was being trained, on what, and how."""
        return json.loads((self.folder / RUN).read_bytes())

    @cached_property
    def state(self) -> dict[str, Any]:
        return json.loads((self.folder / STATE).read_bytes())

    @property
    def step(self) -> int:
        return self.state["step"]

    def model_files(self) -> dict[str, bytes]:
        prefix = f"{MODEL_FILES}/"
        names = [name for name in self.files if name.startswith(prefix)]
        return {name.removeprefix(prefix): (self.folder / name).read_bytes() for name in names}

    @cached_property
    def _tensors(self) -> dict[str, Stored]:
        if INDEX in self.files:
            return indexed_tensors(self.folder)
        pieces = defaultdict(list)  # an earlier release wrote no index
        for name in self.files:
            if name.endswith(".safetensors"):
                tensors, metadata = open_safetensors(self.folder / name)
                places = json.loads(metadata[SHARDING_INFO])
                for key, tensor in tensors.items():
                    pieces[key].append((places[key][OFFSETS], tensor))
        return {key: joined(found) for key, found in pieces.items()}

    def tensors(self, prefix: str) -> dict[str, Stored]:
        return {key.removeprefix(prefix): each for key, each in self._tensors.items() if key.startswith(prefix)}
