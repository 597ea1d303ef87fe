"""The reference's log-probabilities of a DPO run's answers. They lie in its folder, and in each checkpoint."""

import io
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..data.cache.store import StoredExamples
from ..runtime import console, ranks
from ..weights.stored import write_file
from .folder import RunFolder

IN_CHECKPOINT, IN_FOLDER = "reference.npz", "_reference.npz"


@dataclass
class ReferenceScores:
    """Every rank holds all of them."""

    weights: str = ""
    """A checksum of the model that they are from."""
    settings: str = ""
    """A hash of what else decides that model's numbers."""
    tables: dict[str, np.ndarray] = field(default_factory=dict)
    """By the fingerprint of the examples."""

    def of(self, examples: StoredExamples) -> np.ndarray:
        """`[pairs, 2]`, to be filled in. NaN is not yet scored, and infinity is a pair that can't be decoded."""
        if examples.fingerprint not in self.tables:
            self.tables[examples.fingerprint] = np.full((len(examples), 2), np.nan)
        return self.tables[examples.fingerprint]

    def add(self, other: "ReferenceScores") -> None:
        """Take what `other` has and this lacks, if both are from one model."""
        if (other.weights, other.settings) == (self.weights, self.settings):
            for key, theirs in other.tables.items():
                own = self.tables.setdefault(key, theirs)
                np.copyto(own, theirs, where=np.isnan(own))  # in place, since a loader may hold it

    def to_bytes(self) -> bytes:
        np.savez(file := io.BytesIO(), allow_pickle=False, model=[self.weights, self.settings], **self.tables)
        return file.getvalue()

    def write(self, folder: RunFolder) -> None:
        """Collective."""

        def work() -> None:
            folder.check_lock()
            write_file(new := folder.path / f"{IN_FOLDER}.new", [self.to_bytes()])
            new.replace(folder.path / IN_FOLDER)

        ranks.on_main(work)

    @classmethod
    def read(cls, path: Path) -> "ReferenceScores":
        """Empty if the file is missing or damaged, since they can be computed again. Collective."""

        def work() -> ReferenceScores:
            try:
                with np.load(path) as file:
                    tables = dict(file)
                weights, settings = tables.pop("model").tolist()
                return cls(weights, settings, tables)
            except FileNotFoundError:
                return cls()
            except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
                console.warn(f"{path} can't be read, so the reference scores its pairs again.")
                return cls()

        return ranks.on_main(work)
