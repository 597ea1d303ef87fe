"""Tokenises one source into the cache, or finds it there. Runs on one rank."""

import functools
import itertools
import json
import time
from collections.abc import Iterator
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from rich import progress

from ...recipe.data_config import DataConfig
from ...runtime import console
from ...runtime.errors import UserError
from ..chat.tokens import fingerprint_of
from ..read.columns import UnskippableRow
from ..read.row_sources import RawRow, RowSource
from ..types import BadRow, MediaCodec, tokenizer_of
from . import entries, source_report, workers
from .bad_rows import too_many_bad
from .encode import RowEncoder, RowFindings, template_of
from .store import ExampleBlock

CACHE_VERSION = 2
"""Raise it whenever the same rows and settings give other examples, notes or files."""
BATCH_ROWS = 256
_BATCH_BYTES = 2**20


class _EncodedBatch(NamedTuple):
    arrays: dict[str, np.ndarray]
    tally: entries.Tally
    bad: list[entries.RowFault]
    files: list[str]


class CacheBuilder:
    def __init__(self, config: DataConfig, processor: Any, codec: MediaCodec | None, root: Path) -> None:
        self.config = config
        self.processor = processor
        self.codec = codec
        self.root = root

    @functools.cached_property
    def _encoder(self) -> RowEncoder:
        return RowEncoder(self.config, self.processor, self.codec, self.root)

    @functools.cached_property
    def _settings(self) -> list[Any]:
        """All that the tokens depend on, beside the data."""
        return [
            [CACHE_VERSION, version("transformers"), version("tokenizers")],
            [
                type(self.processor).__name__,
                fingerprint_of(tokenizer_of(self.processor)),
                template_of(self.processor),
            ],
            [self.config.system, self.config.train_on, self.config.max_length],
            self.codec.fingerprint if self.codec else None,
        ]

    def build(self, source: RowSource, *, questions: bool, to_the_end: bool) -> Path:
        """Unless `to_the_end`, `on_bad_row: stop` stops at the first batch that has a bad row."""
        digest = source.digest()
        described = json.dumps([self._settings, digest, source.columns, questions], sort_keys=True)
        key = xxhash.xxh3_128_hexdigest(described.encode())
        folders = [[*([folder] if folder else []), Path.cwd()] for folder in source.folders()]
        flat = [str(folder) for folder in dict.fromkeys(itertools.chain(*folders))]
        for found in entries.find(self.root, key, flat) if digest else ():
            # A source that was refused gets another try: its downloads may work now.
            tally = entries.tally_of(found)
            if not too_many_bad(tally.bad, tally.rows, skip=self.config.on_bad_row == "skip"):
                return found
        try:
            writer = entries.EntryWriter(self.root)
        except OSError as error:
            raise self._unwritable(error) from None
        work = functools.partial(self._encode, source.columns, source.places(), folders, questions)
        with (
            writer,
            _TokenisingBar(source) as bar,
            closing(workers.in_order(work, _batches(source.rows()))) as results,
        ):
            listed: list[entries.RowFault] = []
            for done in results:
                try:
                    writer.add(*done)
                except OSError as error:
                    raise self._unwritable(error) from None
                bar.advance(done.tally.rows)
                tally = writer.tally
                listed += done.bad[: source_report.LISTED - len(listed)]
                if not to_the_end and tally.bad and self.config.on_bad_row == "stop":
                    raise source_report.refusal(source.name, source.places(), tally, listed, self.config, whole=False)
            return writer.finish(key, flat)

    def _unwritable(self, error: OSError) -> UserError:
        return UserError(
            f"The data cache {self.root} can't be written: {error.strerror}. Set data.cache_dir to another folder."
        )

    def _encode(
        self,
        columns: dict[str, str],
        places: list[str],
        folders: list[list[Path]],
        questions: bool,
        batch: list[RawRow],
    ) -> _EncodedBatch:
        block, tally = ExampleBlock(), entries.Tally(rows=len(batch))
        bad: list[entries.RowFault] = []
        files: list[str] = []
        self._encoder.start_batch()
        for row, (file, position, value) in enumerate(batch):
            findings = RowFindings()
            try:
                if isinstance(value, BadRow):
                    raise value
                examples = self._encoder.encode(value, columns, folders[file], findings, questions=questions)
            except UnskippableRow as error:
                raise UserError(f"{places[file]} {position}: {error}") from None
            except BadRow as error:
                bad.append(entries.RowFault(file, position, str(error)))
            else:
                for example in examples:
                    block.add(example, row, file, position, self.root)
                tally.cut_tokens += findings.cut_tokens
                for fact in findings.facts:
                    tally.facts[fact] += 1
                    tally.first.setdefault(fact, (file, position))
            files += findings.files
        tally.bad = len(bad)
        return _EncodedBatch(block.arrays(), tally, bad, files)


def _batches(rows: Iterator[RawRow]) -> Iterator[list[RawRow]]:
    batch: list[RawRow] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += _size_of(row.value)
        if len(batch) == BATCH_ROWS or size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _size_of(value: Any) -> int:
    """Roughly, in bytes."""
    if isinstance(value, (str, bytes)):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_size_of, value.values()))
    if isinstance(value, list):
        return 8 * len(value) if value and isinstance(value[0], int) else sum(map(_size_of, value))
    return 3 * value.width * value.height if hasattr(value, "getbands") else 8  # A decoded PIL image.


class _TokenisingBar:
    """A bar on a terminal, and a line now and then in a log. It starts no thread, as workers are forked."""

    def __init__(self, source: RowSource) -> None:
        self._label = console.printable(f"Tokenising {source.name}")
        self._total = source.count()
        self._rows = 0
        self._shown = time.monotonic()
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.completed:,} rows"),
            progress.TimeRemainingColumn(),
            console=console.console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task(self._label, total=self._total)
        self._live = console.console.is_terminal

    def __enter__(self) -> "_TokenisingBar":
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._live:
            self._bar.stop()

    def advance(self, rows: int) -> None:
        self._rows += rows
        if time.monotonic() - self._shown > (0.2 if self._live else 15):
            self._shown = time.monotonic()
            if self._live:
                self._bar.update(self._task, completed=self._rows, refresh=True)
            else:
                console.say(f"{self._label}: {self._rows:,}{f' of {self._total:,}' if self._total else ''} rows")
