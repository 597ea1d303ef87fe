"""Streams with no trainer around them."""

import io
import itertools
import tempfile
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from hf_fsdp2_trainer.data.cache.preparation import prepare_data
from hf_fsdp2_trainer.data.stream.stream import IN_CHECKPOINT, Stream, StreamPosition, StreamSetup
from hf_fsdp2_trainer.recipe.data_config import DataConfig
from hf_fsdp2_trainer.runtime.errors import Failure
from tests.data.support import TOKENIZER, answers


def numbered(numbers, letter=""):
    return [{"prompt": "Qü", "completion": f"{letter}{number}"} for number in numbers]


def parquet(rows, group=50):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=group)
    return file.getvalue()


def as_saved(position):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, IN_CHECKPOINT).write_bytes(position.to_bytes())
        return StreamPosition.read(folder)


class Read:
    """Up to `most` steps of a new stream: their `steps`, the `positions` after them, and its `failure`, if any."""

    def __init__(self, train=None, *, rows=None, start=None, most=10**6, seed=0, show=answers, **settings):
        processor, codec = settings.pop("processor", TOKENIZER), settings.pop("codec", None)
        drop_last = settings.pop("drop_last", False)
        config = DataConfig(train=train, streaming=True, **{"batch_size": 10} | settings)
        prepared = prepare_data(config, processor, codec=codec, train_rows=rows)
        setup = StreamSetup(config, prepared, processor, codec, False, config.batch_size)
        self.steps, self.positions, self.failure = [], [], None
        with closing(Stream(setup, start and as_saved(start), seed, drop_last)) as stream:
            try:
                for _ in range(most):
                    examples, position = stream.next_step()
                    self.steps.append(show(examples))
                    self.positions.append(position)
            except Failure as failure:
                self.failure = str(failure)
        self.all = list(itertools.chain(*self.steps))


def assert_resumes(read, after, most=3):
    """`read(**options)` gives a `Read`."""
    whole = read(most=max(after) + most)
    for steps in after:
        assert read(start=whole.positions[steps - 1], most=most).steps == whole.steps[steps : steps + most], steps
    return whole
