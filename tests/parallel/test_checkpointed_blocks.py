"""`sharding.checkpointed_blocks`, and checkpointing a block that is called by keyword."""

from collections import Counter

import pytest
import torch
from torch import nn

from hf_fsdp2_trainer import ShardingConfig, shard_model
from hf_fsdp2_trainer.parallel import oom
from hf_fsdp2_trainer.parallel.activation_checkpointing import apply_activation_checkpointing
from hf_fsdp2_trainer.runtime import devices
from tests import reference, tiny
from tests.checkpoint import runs
from tests.ranks import run_ranks
from tests.tiny_vision import picture, row, save_vision_model
from tests.trainer.test_gpu import on_gpus, trainer_for
from tests.trainer.test_packed import EPS, RATE, ROWS, assert_as_reference


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"), num_hidden_layers=3)


def count_passes(model, ending):
    passes = Counter()
    for name, module in model.named_modules():
        if name.endswith(ending):
            module.register_forward_pre_hook(lambda *_, name=name: passes.update([name]))
    return passes


def test_only_the_first_blocks_run_twice(llama):
    def passes(count):
        model = shard_model(str(llama), ShardingConfig(checkpointed_blocks=count)).train()
        seen, ids = count_passes(model, "self_attn"), torch.arange(9)[None]
        model(ids, labels=ids, use_cache=False).loss.backward()
        return list(seen.values())

    wanted = {0: [1, 1, 1], 1: [2, 1, 1], 3: [2, 2, 2], 80: [2, 2, 2], None: [2, 2, 2]}
    assert run_ranks(0, lambda: {count: passes(count) for count in wanted}) == [wanted]


def test_a_vision_tower_is_not_counted(tmp_path):
    folder = save_vision_model(tmp_path / "model", "qwen2_vl")

    def work():
        trainer = trainer_for(folder, tmp_path, checkpointed_blocks=1, rows=[row(("image", picture()), "What?")])
        seen = count_passes(trainer.model, "attn")
        trainer.train()
        return [[count for name, count in seen.items() if part in name] for part in ("visual", "language")]

    assert run_ranks(0, work) == [[[2, 2], [2, 1]]]


def test_the_numbers_are_the_references(llama, tmp_path):
    assert_as_reference(llama, tmp_path, 2, checkpointed_blocks=2, activation_offload=True)


def test_a_run_resumes_with_another_number(tmp_path, capfd):
    recipe = runs.write_recipe(tmp_path)

    def work():
        runs.run(recipe, tmp_path / "straight")
        runs.run(recipe, tmp_path / "changed", "sharding.checkpointed_blocks=1", stop_at=2)
        runs.run(recipe, tmp_path / "changed", "sharding.checkpointed_blocks=0", "sharding.compile=auto")

    run_ranks(2, work)
    runs.assert_same_run(tmp_path / "changed", tmp_path / "straight")
    shown = capfd.readouterr().err
    assert "activation_checkpointing full in 1 of 2 decoder blocks" in shown
    assert "compile    auto: off, since this is not a GPU" in shown


@pytest.mark.parametrize("settings", [{"activation_checkpointing": "none"}, {"checkpointed_blocks": -1}])
def test_a_number_that_means_nothing_is_refused(settings):
    with pytest.raises(ValueError, match="checkpointed_blocks"):
        ShardingConfig(**{"checkpointed_blocks": 2} | settings)


@pytest.mark.parametrize(("count", "advised"), [(0, True), (2, True), (3, False), (None, False)])
def test_the_out_of_memory_advice_starts_with_it(llama, count, advised):
    model = reference.AutoModelForCausalLM.from_pretrained(llama)
    message = oom.explain(torch.OutOfMemoryError(), ShardingConfig(checkpointed_blocks=count), None, model=model)
    first = message.split("in this order:\n")[1].split()[0]
    assert (first == "sharding.checkpointed_blocks=null") == ("checkpointed_blocks" in message) == advised


class Noisy(nn.Linear):
    def forward(self, *, hidden, rate):
        return nn.functional.dropout(super().forward(hidden), rate).square()


def noisy_gradients(device, *, checkpointed):
    torch.manual_seed(0)
    block, hidden = Noisy(8, 8, device=device), torch.randn(5, 8, device=device, requires_grad=True)
    if checkpointed:
        apply_activation_checkpointing([block], "full")
    block(hidden=hidden, rate=0.5).sum().backward()
    return hidden.grad, block.weight.grad


def test_a_block_called_by_keyword_shows_its_input_to_checkpoint():
    """`checkpoint` keeps the random state of the GPUs whose tensors it is given, and it saves those tensors."""
    torch.testing.assert_close(*(noisy_gradients("cpu", checkpointed=each) for each in (True, False)))
    block, hidden, saved = Noisy(8, 8), torch.randn(5, 8), []
    apply_activation_checkpointing([block], "full")
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        block(hidden=hidden, rate=0.5)
    assert [each.data_ptr() for each in saved if each.numel()] == [hidden.data_ptr()]


@pytest.mark.gpu
def test_dropout_in_a_block_called_by_keyword_on_a_gpu():
    def work():
        device = devices.start()
        torch.testing.assert_close(*(noisy_gradients(device, checkpointed=each) for each in (True, False)))

    run_ranks(1, work, gpu=True)


@pytest.mark.gpu
def test_on_gpus_fewer_blocks_take_more_memory_for_the_same_curve(tmp_path):
    folder = tiny.save_model(tmp_path / "model", head_dim=64, num_hidden_layers=6)
    losses, peaks = run_ranks(0, lambda: reference.train(folder, ROWS, 6, RATE, eps=EPS)[0])[0], []
    for count in (6, 1):
        out = tmp_path / str(count)
        on_gpus(lambda out=out, count=count: trainer_for(folder, out, checkpointed_blocks=count).train().global_step)
        lines = tiny.read_jsonl(out / "metrics.jsonl")
        assert [line["loss"] for line in lines] == pytest.approx(losses, rel=3e-2)
        peaks.append(lines[-1]["peak_memory_bytes"])
    assert peaks[0] < peaks[1]
