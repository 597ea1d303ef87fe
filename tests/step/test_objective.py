"""An objective decides the loss and the metrics, and nothing else has to know it."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_fsdp2_trainer.trainer import core
from tests import reference, tiny
from tests.checkpoint.runs import finish, make, metrics, numbered_chats, write_recipe
from tests.ranks import run_ranks


class PerExample:
    """The summed loss of an example, averaged over the step's examples."""

    def denominator(self, step):
        return step.examples

    def sums(self, head, batch):
        loss = head.cross_entropy(batch.inputs, batch.positions, batch.targets)
        return {"loss": loss, "labels": torch.tensor(float(len(batch.targets)))}


def test_another_objective_trains_evaluates_and_resumes(tmp_path):
    recipe = write_recipe(tmp_path)
    settings = ["data.shuffle=false", "data.micro_batch_tokens=110", "training.eval_on_start=true"]

    def work():
        core.objective_of = lambda *_: PerExample()
        finish(make(recipe, tmp_path / "first", *settings, "training.max_steps=1"))
        rare = [*settings, "training.logging_steps=3"]
        finish(make(recipe, tmp_path / "rare", *rare), stop_at=2)
        finish(make(recipe, tmp_path / "rare", *rare), stop_at=3)

    run_ranks(2, work)
    model, tokenizer = (kind.from_pretrained(tmp_path / "base") for kind in (AutoModelForCausalLM, AutoTokenizer))

    def expected(rows):
        examples = [reference.tokenise(tokenizer, row) for row in rows]
        labels = sum(label != -100 for _, row in examples for label in row) / len(rows)
        model.zero_grad()
        loss = reference.mean_loss(model, examples, backward=True)
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()]).item()
        return pytest.approx([loss * labels, labels, norm * labels], rel=1e-5)

    before, first, _ = metrics(tmp_path / "first")
    assert [first["loss"], first["labels"], first["grad_norm"]] == expected(numbered_chats()[:4])
    assert [before["eval_loss"], before["eval_labels"]] == pytest.approx(expected(tiny.chats(3, 1)).expected[:2], 1e-5)
    steps = [expected(numbered_chats()[start : start + 4]).expected[1] for start in (0, 4, 8)]
    assert metrics(tmp_path / "rare")[1]["labels"] == pytest.approx(sum(steps) / 3)
