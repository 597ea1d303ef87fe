"""Tokenises one source into the cache, or finds it there. Runs on one rank."""

import functools
import itertools
import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xxhash

from ...recipe.data_config import DataConfig
from ...runtime.errors import UserError
from ...runtime.progress_bar import progress_bar
from ..chat.tokens import fingerprint_of
from ..read.columns import UnskippableRow
from ..read.row_sources import Origin, RawRow, RowSource
from ..read.values import size_of
from ..types import BadRow, MediaCodec, tokenizer_of, writing_to_cache
from . import entries, workers
from .bad_rows import too_many_bad
from .encode import RowEncoder, RowFindings, template_of
from .entries import EncodedBatch
from .pair_encoder import PairEncoder
from .source_report import SourceReport

CACHE_VERSION = 6
"""Raise it whenever the same rows and settings give other examples, notes or files."""
BATCH_ROWS = 256
_BATCH_BYTES = 2**20


class CacheBuilder:
    def __init__(self, config: DataConfig, processor: Any, codec: MediaCodec | None, root: Path, pairs: bool) -> None:
        self.config = config
        self.processor = processor
        self.codec = codec
        self.root = root
        self.pairs = pairs

    @functools.cached_property
    def _encoder(self) -> RowEncoder:
        return (PairEncoder if self.pairs else RowEncoder)(self.config, self.processor, self.codec, self.root)

    @functools.cached_property
    def _settings(self) -> list[Any]:
        """All that the tokens depend on, beside the data."""
        tokenizer = [type(self.processor).__name__, fingerprint_of(tokenizer_of(self.processor))]
        return [
            [CACHE_VERSION, version("transformers"), version("tokenizers")],
            [*tokenizer, template_of(self.processor)],
            [self.config.system, self.config.train_on, self.config.max_length, self.pairs],
            self.codec.fingerprint if self.codec else None,
        ]

    def build(self, source: RowSource, *, questions: bool, to_the_end: bool) -> SourceReport:
        """Unless `to_the_end`, `on_bad_row: stop` stops at the first batch that has a bad row."""
        digest = source.digest()
        asked = questions and self.config.eval_turns
        described = json.dumps([self._settings, digest, source.columns, asked], sort_keys=True)
        key = xxhash.xxh3_128_hexdigest(described.encode())
        flat = list(map(str, dict.fromkeys(itertools.chain(*map(_media_folders, source.folders)))))
        for found in entries.find(self.root, key, flat) if digest else ():
            # A source that was refused gets another try: its downloads may work now.
            tally = entries.tally_of(found)
            if not too_many_bad(tally.bad, tally.rows, skip=self.config.on_bad_row == "skip"):
                return SourceReport(source.name, source.places, found, tally)
        with writing_to_cache(self.root):
            writer = entries.EntryWriter(self.root)
        work = functools.partial(self.encode, source.origin, questions)
        rows = source.rows(self.config.max_length)
        bar = progress_bar(f"Tokenising {source.name}", source.count, "rows")
        with writer, bar as advance, closing(workers.in_order(work, _batches(rows))) as batches:
            report = SourceReport(source.name, source.places, writer.scratch, writer.tally)
            for batch in batches:
                with writing_to_cache(self.root):
                    writer.add(batch)
                advance(batch.tally.rows)
                if not to_the_end and batch.bad and self.config.on_bad_row == "stop":
                    raise report.refusal(self.config, whole=False)
            with writing_to_cache(self.root):
                return replace(report, folder=writer.finish(key, flat))

    def encode(self, source: Origin, questions: bool, rows: list[RawRow]) -> EncodedBatch:
        batch = EncodedBatch(tally := entries.Tally(rows=len(rows)))
        self._encoder.start_batch()
        folders_of = functools.cache(_media_folders)
        for row, (file, position, value) in enumerate(rows):
            findings = RowFindings(files=batch.files)
            try:
                if isinstance(value, BadRow):
                    raise value
                examples = self._encoder.encode(
                    value, source.columns, folders_of(source.folders[file]), findings, questions=questions
                )
            except UnskippableRow as error:
                raise UserError(f"{source.places[file]} {position}: {error}") from None
            except BadRow as error:
                batch.bad.append(entries.RowFault(file, position, str(error)))
                continue
            for example in examples:
                batch.examples.add(example, row, file, position, self.root)
            tally.cut_tokens += findings.cut_tokens
            for fact in findings.facts:
                tally.facts[fact] += 1
                tally.first.setdefault(fact, (file, position))
        tally.bad = len(batch.bad)
        return batch


def _media_folders(own: Path | None) -> list[Path]:
    return [*([own] if own else []), Path.cwd()]


def _batches(rows: Iterator[RawRow]) -> Iterator[list[RawRow]]:
    batch: list[RawRow] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += size_of(row.value)
        if len(batch) == BATCH_ROWS or size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
