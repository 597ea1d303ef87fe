"""Common beginnings in a micro-batch are computed once, and no number changes."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ShardingConfig
from hf_fsdp2_trainer.data.batch.prefixes import LEAST_SAVING, share_prefixes
from hf_fsdp2_trainer.trainer import meter
from tests import reference, tiny
from tests.ranks import run_ranks
from tests.trainer.test_packed import EPS, RATE, arguments


def beginnings(rows):
    """What each token of the full row depends on."""
    return [tuple(row[: end + 1]) for row in rows for end in range(len(row))]


@given(st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=8), min_size=1, max_size=6))
def test_each_distinct_beginning_is_kept_once(rows):
    full = beginnings(rows)
    prefixes = share_prefixes([np.array(row, dtype=np.int32) for row in rows])
    if prefixes is None:
        assert len(set(full)) > (1 - LEAST_SAVING) * len(full)
        return
    short = [full[place] for place in prefixes.kept]
    assert sorted(short) == sorted(set(full))
    assert [short[place] for place in prefixes.spread] == full


@pytest.mark.parametrize("checkpointing", ["none", "selective", "full"])
def test_a_shared_question_is_run_once_and_learned_for_each_answer(tmp_path, checkpointing):
    folder = tiny.save_model(tmp_path / "model", "mistral", sliding_window=20)
    question = {"role": "user", "content": "what did the red fox do on the hill?"}
    answers = ["ran up", "ran far", "ran up", "sat"]  # labels are shared too, and one example whole
    rows = [{"messages": [question, {"role": "assistant", "content": answer}]} for answer in answers] * 2

    def work():
        trainer = FSDP2Trainer(
            str(folder),
            arguments(tmp_path),
            train_dataset=rows,
            data=DataConfig(batch_size=4, shuffle=False),
            sharding=ShardingConfig(activation_checkpointing=checkpointing),
        )
        seen = []
        trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.append(args[0].numel()))
        trainer.train()
        return seen[-1], reference.whole_weights(trainer.model)

    ((computed, weights),) = run_ranks(1, work)
    examples = [reference.tokenise(AutoTokenizer.from_pretrained(folder), row)[0] for row in rows[4:]]
    assert computed == len(set(beginnings(examples)))
    losses, norms, model = reference.train(folder, rows, 4, RATE, eps=EPS)
    lines = tiny.read_jsonl(tmp_path / "metrics.jsonl")
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-5)
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=1e-4)
    assert lines[-1]["tokens"] == sum(map(len, examples))
    torch.testing.assert_close(weights, reference.whole_weights(model), atol=5e-5, rtol=1e-4)


def test_mfu_leaves_out_what_was_not_computed(tmp_path, monkeypatch):
    monkeypatch.setattr(meter, "peak_flops", lambda name: 1e12)
    folder = tiny.save_model(tmp_path / "model")
    rows = tiny.chats(1) * 6

    def work():
        data = DataConfig(batch_size=6)
        FSDP2Trainer(str(folder), arguments(tmp_path), train_dataset=rows, data=data).train()

    run_ranks(2, work)
    (line,) = tiny.read_jsonl(tmp_path / "metrics.jsonl")
    length, width = line["tokens"] / 6, 32
    blocks = 2 * (3 * width * width + 3 * width * 64 + 2 * width)
    # Each rank takes one copy through the blocks' matrices, and all three through attention and the head.
    products = 2 * length * blocks + 6 * 2 * width * length**2 + line["label_tokens"] * width * 259
    seconds = line["tokens"] / line["tokens_per_second"]
    assert line["mfu"] == pytest.approx(6 * products / seconds / 2 / 1e12)
