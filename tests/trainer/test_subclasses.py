"""`with_fsdp2` and `Seq2SeqTrainer`, against the stock classes in one process."""

import gc
import math
from functools import partial

import datasets
import pytest
import torch
import transformers
import trl
from peft import LoraConfig
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainingArguments
from trl import DPOTrainer, KTOTrainer, RewardTrainer, SFTTrainer

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, Seq2SeqTrainer, ShardingConfig, with_fsdp2
from hf_fsdp2_trainer.runtime import ranks
from hf_fsdp2_trainer.runtime.errors import Stopped, UserError
from tests import tiny
from tests.checkpoint.runs import result, signal_at
from tests.parts import part
from tests.ranks import run_ranks
from tests.weights.sharded import gathered

SETTINGS = {
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-4,
    "logging_steps": 1,
    "num_train_epochs": 1,
    "save_strategy": "no",
    "bf16": False,
    "disable_tqdm": True,
    "train_sampling_strategy": "sequential",
}


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "1")  # TRL sends none then


def pairs(count):
    rows = [[turn["content"] for turn in row["messages"][:2]] for row in tiny.chats(count)]
    return [{"prompt": f"{prompt}:", "chosen": f" {answer}", "rejected": f" no {prompt}"} for prompt, answer in rows]


def completions(count, **more):
    return [{"prompt": row["prompt"], "completion": row["chosen"]} | more for row in pairs(count)]


def verdicts(count):
    return [row | {"label": number % 3 > 0} for number, row in enumerate(completions(count))]


def lora():
    return {"peft_config": LoraConfig(r=2, init_lora_weights="gaussian")}


# In batches of 4, 9 rows leave one rank with none, and 11 leave it with fewer than the other.
TRL = {
    "sft": (SFTTrainer, trl.SFTConfig, completions(9), dict),
    "dpo": (DPOTrainer, trl.DPOConfig, pairs(11), dict),
    "dpo with lora": (DPOTrainer, trl.DPOConfig, pairs(9), lora),
    "reward": (RewardTrainer, trl.RewardConfig, pairs(11), dict),
    "kto": (KTOTrainer, trl.KTOConfig, verdicts(12), dict),
}


def trl_trainer(name, base, out, *, ours, size=2, settings=None, **keywords):
    gc.freeze()
    kind, config, rows, more = TRL[name]
    sizes = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), size)
    args = config(out, **SETTINGS | sizes | (settings or {}))
    data = datasets.Dataset.from_list(rows)
    keywords = {"model": str(base), "args": args, "train_dataset": data, "eval_dataset": data} | more() | keywords
    return (with_fsdp2(kind) if ours else kind)(**keywords)


def curve(trainer):
    keys = ("loss", "grad_norm", "rewards/margins")
    return [line[key] for line in trainer.state.log_history for key in keys if key in line]


def trained(trainer):
    trainer.train()
    weights = gathered(trainer.model) if isinstance(trainer, FSDP2Trainer) else trainer.model.state_dict()
    return curve(trainer), trainer.evaluate()["eval_loss"], {key: each.clone() for key, each in weights.items()}


def assert_alike(ours, theirs, name):
    assert ours[0] == pytest.approx(theirs[0], rel=1e-4, abs=1e-5), name
    assert ours[1] == pytest.approx(theirs[1], rel=1e-4), name
    torch.testing.assert_close(ours[2], theirs[2], rtol=1e-3, atol=1e-4, msg=lambda text: f"{name}: {text}")


def resumed(build):
    with pytest.raises(Stopped):
        build(callbacks=[signal_at(1)]).train()
    trainer = build()
    trainer.train(resume_from_checkpoint=True)
    return trainer


def test_trl_trainers_give_the_stock_numbers_and_resume(tmp_path):
    base = tiny.save_model(tmp_path / "base")

    def stock(names, size):
        return {name: trained(trl_trainer(name, base, tmp_path / "stock", ours=False, size=size)) for name in names}

    def work():
        runs = {}
        for name in TRL:
            build = partial(trl_trainer, name, base, tmp_path / name, ours=True)
            trainer = build()
            others = [trainer.ref_model] if name in ("dpo", "kto") else []
            assert all(isinstance(each, DTensor) for model in (trainer.model, *others) for each in model.parameters())
            runs[name] = trained(trainer)
            again = resumed(build)
            assert curve(again) == runs[name][0], name
            again.save_model()
        with pytest.raises(UserError, match=r"training\.beta was 0.1 and is now 0.5"):
            trl_trainer("dpo", base, tmp_path / "dpo", ours=True, settings={"beta": 0.5}).train(True)
        # KTO's loss depends on each rank's batch, so its reference is TRL on two ranks.
        return runs, stock(["kto"], 2)

    ours, theirs = run_ranks(2, work)[0]
    theirs |= run_ranks(0, lambda: stock(TRL.keys() - {"kto"}, 4))[0]
    for name in TRL:
        assert_alike(ours[name], theirs[name], name)
    torch.testing.assert_close(result(tmp_path / "dpo"), ours["dpo"][2], rtol=0, atol=0)


def test_models_with_no_weights_yet_and_our_keywords(tmp_path):
    base = tiny.save_model(tmp_path / "base")
    other = tiny.save_model(tmp_path / "other", intermediate_size=48)

    def empty(folder):
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))

    def work():
        build = partial(trl_trainer, "dpo", base, tmp_path / "out", ours=True)
        sharding = ShardingConfig(precision="fp32", cpu_offload=True)
        trainer = build(
            model=empty(base), ref_model=empty(other), sharding=sharding, settings={"save_strategy": "epoch"}
        )
        assert part(trainer, "sharded").sharding == sharding
        run = trained(trainer)
        with pytest.raises(UserError, match="the weights of ref_model was"):
            build().train(resume_from_checkpoint=True)
        for name in ("sync_ref_model", "precompute_ref_log_probs"):
            with pytest.raises(UserError, match=f"DPOConfig.{name} can't be used"):
                build(settings={name: True})
        return run

    def stock():
        reference = AutoModelForCausalLM.from_pretrained(other)
        return trained(trl_trainer("dpo", base, tmp_path / "stock", ours=False, size=4, ref_model=reference))

    assert_alike(run_ranks(2, work)[0], run_ranks(0, stock)[0], "dpo")


class Distilling(transformers.Trainer):
    def __init__(self, teacher, **stock):
        super().__init__(**stock)
        self.teachers = [teacher.eval()]

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        with torch.no_grad():
            wanted = self.teachers[0](input_ids=inputs["input_ids"]).logits
        outputs = model(input_ids=inputs["input_ids"])
        loss = (outputs.logits - wanted).square().mean()
        return (loss, outputs) if return_outputs else loss


def test_a_users_own_subclass(tmp_path):
    base, other = tiny.save_model(tmp_path / "base"), tiny.save_model(tmp_path / "other", intermediate_size=48)
    rows = [{"input_ids": [n, 1, 2], "labels": [n, 1, 2]} for n in range(7)]

    def work(kind, size):
        sizes = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), size)
        args = TrainingArguments(tmp_path / str(size), **SETTINGS, **sizes)
        teacher, model = map(AutoModelForCausalLM.from_pretrained, (other, base))
        trainer = kind(teacher, model=model, args=args, train_dataset=rows, eval_dataset=rows)
        assert isinstance(trainer, Distilling)
        assert isinstance(teacher.lm_head.weight, DTensor) == (kind is not Distilling)
        return trained(trainer)

    theirs = run_ranks(0, lambda: work(Distilling, 4))[0]
    assert_alike(run_ranks(2, lambda: work(with_fsdp2(Distilling), 2))[0], theirs, "distilling")


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("_inner_training_loop", "loop of its own"),
        ("_save", "never be called"),
        ("train", r"does not call super\(\).train\(\)"),
        ("save_model", r"does not call super\(\).save_model\(\)"),
        ("__init__", r"does not call super\(\).__init__\(\)"),
    ],
)
def test_a_subclass_that_can_not_work_is_refused(name, said):
    own = type("Own", (transformers.Trainer,), {name: lambda self: getattr(transformers.Trainer, name)(self)})
    with pytest.raises(UserError, match=f"(?s)can't shard Child: Own.{name} .*{said}"):
        with_fsdp2(type("Child", (own,), {}))


def test_no_name_of_ours_can_collide_with_a_subclasss(tmp_path):
    base, rows = tiny.save_model(tmp_path / "base"), [{"input_ids": [1, 2], "labels": [1, 2]}]

    def names(kind):
        args = TrainingArguments(tmp_path / kind.__name__, **SETTINGS)
        trainer = kind(AutoModelForCausalLM.from_pretrained(base), args, train_dataset=rows)
        trainer.train()
        return {name for name in dir(trainer) if not name.startswith(("_FSDP2Trainer__", "__"))}

    (own,) = run_ranks(0, lambda: names(FSDP2Trainer) - names(transformers.Trainer))
    assert own <= {"from_recipe", "run_to_end", "offload", "close", "_eval_dataloaders"}


def test_a_subclass_that_leaves_the_loss_alone_takes_the_packed_path(tmp_path):
    base = tiny.save_model(tmp_path / "base")

    class Tagging(transformers.Trainer):
        def log(self, logs, start_time=None):
            self._feed = self._data = self.objective = self.sharded = "the subclass's own"
            super().log(logs | {"tag": 1}, start_time)

    def work():
        args = TrainingArguments(tmp_path / "out", max_steps=2, logging_steps=1, save_strategy="no")
        data = DataConfig(batch_size=2)
        trainer = with_fsdp2(Tagging)(str(base), args, train_dataset=pairs(4), data=data, objective="dpo")
        trainer.train()
        return trainer.state.log_history[0]

    (line,) = run_ranks(0, work)
    assert (line["tag"], line["loss"]) == (1, pytest.approx(math.log(2)))


def test_what_needs_no_new_class():
    assert with_fsdp2(transformers.Trainer) is with_fsdp2(FSDP2Trainer) is FSDP2Trainer
    assert with_fsdp2(Distilling) is with_fsdp2(Distilling)
    with pytest.raises(UserError, match="Pass the class itself"):
        with_fsdp2(torch.nn.Linear)


def save_t5(folder):
    tokenizer = tiny.byte_tokenizer()
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    config = transformers.T5Config(**sizes, **ids, decoder_start_token_id=tokenizer.pad_token_id, dropout_rate=0.0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def seq2seq(kind, base, out, size, **keywords):
    gc.freeze()
    is_t5 = base.name == "t5"
    tokenizer = AutoTokenizer.from_pretrained(base, padding_side="right" if is_t5 else "left")
    model = (transformers.AutoModelForSeq2SeqLM if is_t5 else AutoModelForCausalLM).from_pretrained(base)
    rows = []
    for row in completions(9):
        # A decoder's rows have one length, so that padding is the same in any batch.
        prompt = tokenizer(row["prompt"] if is_t5 else row["prompt"].ljust(8)[:8])["input_ids"]
        labels = (
            tokenizer(row["completion"])["input_ids"] if is_t5 else [-100] * (len(rows) % 4) + prompt[len(rows) % 4 :]
        )
        rows.append({"input_ids": prompt, "labels": labels})
    sizes = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), size)
    args = transformers.Seq2SeqTrainingArguments(
        out, **SETTINGS, **sizes, predict_with_generate=True, generation_max_length=12
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model if is_t5 else None)
    return kind(model, args, collator, rows, rows, tokenizer, **keywords)


def test_seq2seq_trainer_generates_the_stock_answers_and_resumes(tmp_path):
    bases = [save_t5(tmp_path / "t5"), tiny.save_model(tmp_path / "llama")]

    def run(trainer):
        numbers = trained(trainer)
        outputs = [trainer.predict(trainer.eval_dataset, num_beams=beams) for beams in (1, 2)]
        return numbers, [each.predictions.tolist() for each in outputs], outputs[0].metrics["test_loss"]

    def work():
        runs = []
        for base in bases:
            build = partial(seq2seq, Seq2SeqTrainer, base, tmp_path / f"{base.name}-out", 2)
            runs.append(run(build()))
            assert curve(resumed(build)) == runs[-1][0][0]
        ranks.barrier()
        return runs

    stock = run_ranks(
        0, lambda: [run(seq2seq(transformers.Seq2SeqTrainer, base, tmp_path / "stock", 4)) for base in bases]
    )
    for ours, theirs, base in zip(run_ranks(2, work)[0], stock[0], bases, strict=True):
        assert_alike(ours[0], theirs[0], base.name)
        assert ours[2] == pytest.approx(theirs[2], rel=1e-4), base.name
        assert len(ours[1][0]) == 9
        assert ours[1] == theirs[1], base.name


@pytest.mark.gpu
def test_trl_dpo_on_gpus(tmp_path):
    base = tiny.save_model(tmp_path / "base")
    count = torch.cuda.device_count()

    def work():
        return trained(trl_trainer("dpo", base, tmp_path / "out", ours=True, settings={"bf16": True}))[0]

    stock = run_ranks(0, lambda: trained(trl_trainer("dpo", base, tmp_path / "stock", ours=False, size=2 * count))[0])
    assert run_ranks(count, work, gpu=True)[0][::3] == pytest.approx(stock[0][::3], rel=0.1)
