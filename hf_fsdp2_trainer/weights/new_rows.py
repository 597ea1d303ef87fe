"""A base model's weights, read as if they had the rows of the new tokens."""

import bisect
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..models.names import plain_name
from ..models.token_rows import ROWS, table_of
from ..models.vocabulary import Vocabulary, token_tables
from .keys import Conversion, plain_view
from .shards import model_tensors
from .stored import Stored

_SPREAD = 0.01
"""Of new rows around the mean, as a share of the old rows' spread. It tells them apart."""


class BaseWeights:
    """The first value of each of `model`'s tensors that comes from the base model's `files`."""

    def __init__(self, model: nn.Module, files: Mapping[str, Stored], vocabulary: Vocabulary | None) -> None:
        self.conversion, self._model = Conversion(model, files), model
        self._tables: dict[str, Stored] = {}
        if vocabulary is not None and vocabulary.changes_weights:
            started = functools.cache(functools.partial(_with_new_rows, vocabulary=vocabulary))
            found = {name: self.conversion.find(name) for name in token_tables(self.conversion.model)}
            self._tables = {name: started(old) for name, old in found.items() if old and old.rows == vocabulary.rows}

    def find(self, name: str) -> Stored | None:
        path, is_rows, adapter = name.partition(ROWS)
        if not is_rows:
            return self._tables.get(plain_name(name)) or self.conversion.find(name)
        layer: Any = self._model.get_submodule(path)
        table = self.find(table_of(name))
        return table and _picked(table, layer.token_indices[adapter])


def unlike_the_files(model: nn.Module, vocabulary: Vocabulary | None) -> set[str]:
    """The tensors whose new rows have to be saved with them, since no adapter takes those rows' place."""
    if vocabulary is None or not vocabulary.changes_weights:
        return set()
    tables = token_tables(plain_view(model))
    names = (name for name in model_tensors(model) if plain_name(name) in tables)
    return {name for name in names if ".original_module." not in name and ".token_adapter.base_layer.w" not in name}


def _with_new_rows(table: Stored, vocabulary: Vocabulary) -> Stored:
    """A new row depends on its number and the old rows alone. Only a rank that reads one works out their mean."""
    new = sorted({*vocabulary.new, *range(table.rows, vocabulary.size)})

    @functools.cache
    def mean_and_spread() -> tuple[torch.Tensor, torch.Tensor]:
        sums = torch.zeros(2, *table.shape[1:], dtype=torch.float64, device="cpu")
        for rows in table.blocks(0, vocabulary.known):
            sums[0] += (wide := rows.double()).sum(0)
            sums[1] += wide.square().sum(0)
        mean, square = sums / vocabulary.known
        return mean, (square - mean.square()).clamp(min=0).sqrt()

    def read(start: int, stop: int) -> torch.Tensor:
        if not (fresh := new[bisect.bisect_left(new, start) : bisect.bisect_left(new, stop)]):
            return table.read(min(start, table.rows), min(stop, table.rows))
        rows = torch.empty(stop - start, *table.shape[1:], dtype=table.dtype, device="cpu")
        top = 0
        for old in table.blocks(start, min(stop, table.rows)):
            rows[top : top + len(old)] = old
            top += len(old)
        mean, spread = mean_and_spread()
        for row in fresh:
            noise = torch.randn(mean.shape, generator=torch.Generator().manual_seed(row), device="cpu")
            rows[row - start] = mean + _SPREAD * spread * noise
        return rows

    return Stored((vocabulary.size, *table.shape[1:]), table.dtype, read)


def _picked(table: Stored, rows: Sequence[int]) -> Stored:
    def read(start: int, stop: int) -> torch.Tensor:
        return torch.cat([table.read(0, 0), *(table.read(row, row + 1) for row in rows[start:stop])])

    return Stored((len(rows), *table.shape[1:]), table.dtype, read)
