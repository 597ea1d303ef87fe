"""Each rank tokenises its share of the rows, on a thread, and then all get the tokens."""

import copy
import pickle
import shutil
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ...recipe.data_config import DataConfig
from ...runtime import ranks
from ...runtime.errors import Failure
from ..cache.builder import CacheBuilder
from ..cache.entries import EncodedBatch
from ..cache.store import ARRAYS, INDEX, ExampleArrays
from ..read.row_sources import Origin
from ..types import MediaCodec
from .buffer import Cursor, Drawn, DrawnRow


@dataclass(eq=False)
class HeldExamples(ExampleArrays):
    """Some of one row's examples, in memory."""

    downloads: dict[str, bytes]

    def _file(self, name: str) -> str | bytes:
        return self.downloads.get(name, name)


@dataclass(frozen=True)
class EncodedRow:
    cursor: Cursor
    batch: EncodedBatch
    downloads: dict[str, bytes]
    """Its images and videos that are given by URL. Nothing is kept on disk, which an endless stream would fill."""

    def __len__(self) -> int:
        return len(self.batch.examples.entries)

    @property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(np.array(self.batch.examples.entries, INDEX)["digest"].tobytes())

    def examples(self, span: slice, origin: Origin) -> HeldExamples:
        block = self.batch.examples
        ids, learned, extras = (np.frombuffer(getattr(block, name), ARRAYS[name]) for name in list(ARRAYS)[1:])
        return HeldExamples(
            origin.places, 1, np.array(block.entries[span], INDEX), ids, learned, extras, self.downloads
        )


Encoded = EncodedRow | Failure | None


class Tokeniser:
    """`start` and `finish` are collective, and take turns."""

    def __init__(
        self, config: DataConfig, processor: Any, codec: MediaCodec | None, pairs: bool, origins: list[Origin]
    ) -> None:
        self._origins = origins
        self._scratch = tempfile.TemporaryDirectory(prefix="hf-fsdp2-stream-")
        # A copy, because a callback that uses the tokenizer may turn on its truncation.
        self._builder = CacheBuilder(config, copy.deepcopy(processor), codec, Path(self._scratch.name), pairs)
        self._thread = ThreadPoolExecutor(1, "stream")
        self._work: Future[list[tuple[int, Encoded]]] | None = None

    def start(self, rows: list[tuple[int, Drawn]]) -> None:
        """`rows` are rank 0's, each after the number of its source."""
        own = ranks.scatter([rows[rank :: ranks.world_size()] for rank in range(ranks.world_size())])
        self._work = self._thread.submit(lambda: [(source, self._encode(source, row)) for source, row in own])

    def finish(self) -> list[tuple[int, Encoded]]:
        """All ranks' rows, in the order in which they were given."""
        work, self._work = self._work, None
        if work is None:
            return []
        shares = ranks.gather(ranks.together(work.result))
        return [share[turn] for turn in range(len(shares[0])) for share in shares if turn < len(share)]

    def close(self) -> None:
        self._thread.shutdown()
        self._scratch.cleanup()

    def _encode(self, source: int, drawn: Drawn) -> Encoded:
        """One row at a time, so that its tokens can't depend on which rank had it."""
        if not isinstance(drawn, DrawnRow):
            return drawn
        root, row = self._builder.root, drawn.row._replace(value=pickle.loads(drawn.row.value))
        try:
            batch = self._builder.encode(self._origins[source], False, [row])
        except Failure as failure:
            return failure
        fetched = [Path(path) for path in batch.files if Path(path).is_relative_to(root)]
        downloads = {str(path.relative_to(root)): path.read_bytes() for path in fetched}
        for folder in {path.parent for path in fetched}:
            shutil.rmtree(folder)
        return EncodedRow(drawn.cursor, batch, downloads)
