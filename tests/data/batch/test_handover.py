import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainingArguments

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer
from hf_fsdp2_trainer.data.batch.handover import Handover
from hf_fsdp2_trainer.runtime import host_memory
from tests import tiny
from tests.ranks import run_ranks


def test_only_a_batch_that_might_not_fit_goes_through_the_pipe(monkeypatch, capfd):
    monkeypatch.setattr(host_memory, "free_shared_bytes", lambda: 2 * 2 * 4000)
    batches = [{"pixels": [torch.arange(float(count))]} for count in (999, 1000, 5000)]

    def work():
        handover = Handover(None, {})
        loader = DataLoader(batches, batch_size=None, collate_fn=handover, num_workers=1)
        got = [handover.received(each)["pixels"][0] for each in loader]
        assert all(each.equal(batch["pixels"][0]) for each, batch in zip(got, batches, strict=True))
        return [each.is_shared() for each in got]

    assert run_ranks(2, work) == [[True, False, False]] * 2
    assert capfd.readouterr().err.count("--shm-size") == 1


class Rows(IterableDataset):
    def __iter__(self):
        return ({"input_ids": torch.arange(5) + n, "labels": torch.arange(5) + n} for n in range(8))


def test_each_loader_trains_alike_with_no_shared_memory(tmp_path, monkeypatch, capfd):
    folder = tiny.save_model(tmp_path / "model")
    feeds = [
        {"train_dataset": tiny.chats(8), "data": DataConfig(batch_size=4)},
        {"train_dataset": list(Rows())},
        {"train_dataset": Rows()},
    ]

    def loss(feed, workers):
        options = {"max_steps": 2, "save_strategy": "no", "disable_tqdm": True}
        args = TrainingArguments(tmp_path / "out", dataloader_num_workers=workers, **options)
        return FSDP2Trainer(str(folder), args, **feed).train().training_loss

    def full(*_):
        raise RuntimeError("No space left on device")

    def work():
        monkeypatch.setattr(host_memory, "free_shared_bytes", lambda: 0)
        monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", full)
        for feed in feeds:
            assert loss(feed, 1) == pytest.approx(loss(feed, 0), abs=0)

    run_ranks(0, work)
    assert capfd.readouterr().err.count("/dev/shm is too small") == len(feeds)
