"""The models that a subclass keeps beside its own, under `with_fsdp2`."""

import pytest
import torch
import transformers
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, TrainingArguments

from hf_fsdp2_trainer import with_fsdp2
from hf_fsdp2_trainer.runtime.errors import UserError
from tests import tiny
from tests.ranks import run_ranks


def test_each_is_sharded_however_it_is_kept_and_one_that_learns_is_refused(tmp_path):
    base, ids = tiny.save_model(tmp_path / "base"), torch.tensor([[1, 2, 3]])

    def load():
        return AutoModelForCausalLM.from_pretrained(base)

    class Keeping(transformers.Trainer):
        def __init__(self, **stock):
            super().__init__(**stock)
            self.teacher = self.accelerator.prepare(load())
            self.by_name, self.listed = {"judge": load()}, torch.nn.ModuleList([load()])
            self.nested = [[self.accelerator.prepare_model(load(), evaluation_mode=True)]]
            self.probe = self.accelerator.prepare_model(torch.nn.Linear(2, 2), evaluation_mode=True)

    class TrainingTwo(transformers.Trainer):
        def __init__(self, **stock):
            super().__init__(**stock)
            self.critic = load()
            self.critic_optimizer = torch.optim.SGD(self.critic.parameters())

    def work():
        args, wanted = TrainingArguments(tmp_path / "out"), load()(ids).logits
        trainer = with_fsdp2(Keeping)(model=load(), args=args)
        for model in (trainer.teacher, trainer.by_name["judge"], trainer.listed[0], trainer.nested[0][0]):
            assert all(isinstance(weight, DTensor) for weight in model.parameters())
            torch.testing.assert_close(model(ids.to(args.device)).logits.cpu(), wanted)
        assert trainer.probe.weight.device.type == args.device.type
        with pytest.raises(UserError, match="would freeze critic, which an optimizer holds"):
            with_fsdp2(TrainingTwo)(model=load(), args=args)

    run_ranks(2, work)
