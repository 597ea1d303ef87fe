"""DPO, SimPO and ORPO against a plain loop, and DPO against TRL."""

import copy
import gc
import math

import datasets
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    TrainingArguments,
)

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ObjectiveConfig, ShardingConfig
from hf_fsdp2_trainer.runtime import ranks
from hf_fsdp2_trainer.runtime.errors import UserError
from hf_fsdp2_trainer.step import head
from tests import architectures, pair_reference, reference, tiny, tiny_vision
from tests.parts import part
from tests.ranks import run_ranks
from tests.trainer.test_packed import LINEARS
from tests.trainer.test_vision import Gradients

ROWS = pair_reference.pairs(9)  # steps of 4, 4 and 1: the last leaves ranks with nothing to do
HELD_OUT = pair_reference.pairs(5, seed=1)
DPO = {"name": "dpo", "beta": 0.1}
OBJECTIVES = [
    DPO,
    {"name": "dpo", "beta": 0.5, "loss": "hinge", "sft_weight": 0.3},
    {"name": "dpo", "beta": 0.4, "loss": "ipo"},
    {"name": "simpo", "beta": 2.0, "margin": 0.7, "sft_weight": 0.1},
    {"name": "orpo", "beta": 0.3},
]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """With dropout, which must stay off."""
    return tiny.save_model(tmp_path_factory.mktemp("llama"), attention_dropout=0.3)


class Steps(Gradients):
    """Each step's weights, beside its gradients."""

    def __init__(self):
        super().__init__()
        self.weights = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        super().on_pre_optimizer_step(args, state, control, model)
        self.weights.append(reference.whole_weights(model))


def trainer_for(model, out, objective, rows=ROWS, *, data=None, sharding=None, training=None, **options):
    gc.freeze()  # each train() collects garbage, which takes longer than these runs do
    settings = {"optim": "sgd", "learning_rate": 0.01, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
    settings |= {"num_train_epochs": 1, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    return FSDP2Trainer(
        model,
        TrainingArguments(str(out), **settings | (training or {})),
        train_dataset=rows,
        data=DataConfig(**{"batch_size": 4, "shuffle": False, "max_length": 260} | (data or {})),
        sharding=ShardingConfig(**sharding or {}),
        objective=ObjectiveConfig(**objective),
        **options,
    )


def lines_of(trainer):
    return [line for line in trainer.state.log_history if "loss" in line]


def plain(folder, lora=None):
    vision = hasattr(AutoProcessor.from_pretrained(folder), "image_processor")
    model = (AutoModelForImageTextToText if vision else AutoModelForCausalLM).from_pretrained(folder)
    return (get_peft_model(model, lora) if lora else model).eval()


def assert_close(line, wanted, prefix="", tolerance=1e-5):
    assert line[f"{prefix}loss"] == pytest.approx(wanted["loss"], rel=tolerance)
    assert line[f"{prefix}rewards/margins"] == pytest.approx(wanted["rewards/margins"], rel=tolerance, abs=tolerance)
    assert line[f"{prefix}rewards/accuracies"] == pytest.approx(wanted["rewards/accuracies"])


def check(folder, out, objective, rows=ROWS, *, model=None, frozen=None, tolerance=1e-5, **options):
    """Every step's loss, metrics and gradients are the plain loop's at the same weights. Collective."""
    seen = Steps()
    trainer = trainer_for(folder, out, objective, rows, callbacks=[seen], **options)
    trainer.train()
    if ranks.rank() == 0:
        processor = trainer.processing_class
        model, frozen = model or plain(folder, options.get("peft_config")), frozen or plain(folder)
        formula = {key: value for key, value in objective.items() if key != "reference"}
        steps = [rows[start : start + 4] for start in range(0, len(rows), 4)]
        for step, line, weights, grads in zip(steps, lines_of(trainer), seen.weights, seen.steps, strict=True):
            assert not model.load_state_dict(weights, strict=False).unexpected_keys
            expected = pair_reference.step(model, frozen, processor, step, **formula)
            if (
                part(trainer, "sharded").sharding.compile and line["step"] == 1
            ):  # two graphs round apart, which breaks the ties
                expected["rewards/accuracies"] = line["rewards/accuracies"]
            assert_close(line, expected)
            assert line["examples"] == len(step)
            wanted = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
            assert wanted.keys() <= grads.keys()
            error = torch.nn.utils.get_total_norm([grad.cpu() - wanted.get(name, 0) for name, grad in grads.items()])
            assert error <= tolerance * torch.nn.utils.get_total_norm(wanted.values()), objective
        assert lines_of(trainer)[-1]["rewards/margins"] != 0
    return trainer


@pytest.mark.parametrize("count", [1, slow(2), 3])
def test_each_objective_is_the_plain_loops(llama, tmp_path, monkeypatch, count):
    monkeypatch.setattr(head, "CHUNK_TOKENS", 40)

    def work():
        for number, objective in enumerate(OBJECTIVES):
            check(llama, tmp_path / str(number), objective)

    run_ranks(count, work)


def vision_pairs(folder, video=True):
    """Text, images and videos, in two steps. Two pairs have the same tokens for different pictures."""
    rows = list(tiny_vision.mixed_rows(folder, video).values())
    tiny_vision.picture(seed=9).save(folder / "other.png")
    rows.insert(2, tiny_vision.row(("image", str(folder / "other.png")), "What is it?", answer="a hill"))
    wrong = {"role": "assistant", "content": [{"type": "text", "text": "a green hat"}]}
    pairs = [{"chosen": row["messages"], "rejected": [row["messages"][0], wrong]} for row in rows]
    return pairs + pairs[: 6 - len(pairs)]


@pytest.mark.parametrize(
    ("family", "count", "objectives"),
    [
        ("qwen2_vl", 2, [DPO]),
        *(slow("qwen2_vl", count, OBJECTIVES) for count in (1, 2, 3)),
        *(slow(family, 2, [DPO]) for family in tiny_vision.FAMILIES[1:]),
    ],
    ids=lambda value: str(len(value) if isinstance(value, list) else value),
)
def test_with_images(tmp_path, family, count, objectives):
    folder = tiny_vision.save_vision_model(tmp_path / "model", family)
    rows = vision_pairs(tmp_path, video=family != "smolvlm")

    def work():
        for number, objective in enumerate(objectives):
            check(folder, tmp_path / str(number), objective, rows, data={"max_length": 1024})

    run_ranks(count, work)


@pytest.mark.slow
@pytest.mark.parametrize("objective", [DPO, OBJECTIVES[4]], ids=["dpo", "orpo"])
def test_with_images_in_a_context_group(tmp_path, objective):
    folder, rows = tiny_vision.save_vision_model(tmp_path / "model"), vision_pairs(tmp_path)
    options = {"data": {"max_length": 1024}, "sharding": {"context_parallel": 3}}
    run_ranks(3, lambda: check(folder, tmp_path / "out", objective, rows, **options) and None)


@pytest.mark.slow
def test_a_pair_whose_image_is_damaged_is_left_out(tmp_path):
    folder, good = tiny_vision.save_vision_model(tmp_path / "model"), vision_pairs(tmp_path, video=False)[:3]
    (tmp_path / "cut.png").write_bytes((tmp_path / "0.png").read_bytes()[:200])
    question = tiny_vision.row(("image", str(tmp_path / "cut.png")), "What?")["messages"][0]
    bad = {side: [question, chat[1]] for side, chat in good[0].items()}
    objective, data = OBJECTIVES[1], {"on_bad_row": "skip", "max_length": 1024, "batch_size": 22}

    def work():
        trainer = trainer_for(folder, tmp_path / "out", objective, [bad, *good * 7], data=data)
        trainer.train()
        (line,) = lines_of(trainer)
        assert line["examples"] == 21
        assert_close(
            line, pair_reference.step(plain(folder), plain(folder), trainer.processing_class, good, **objective)
        )

    run_ranks(2, work)


def test_a_prompt_and_its_images_are_computed_once(tmp_path):
    folder, rows = tiny_vision.save_vision_model(tmp_path / "model"), vision_pairs(tmp_path)[1:3]

    def work():
        trainer = trainer_for(folder, tmp_path / "out", DPO, rows)
        (batch,) = next(iter(trainer.get_train_dataloader())).micro_batches
        stock = pair_reference.model_inputs(trainer.processing_class, rows[0]["chosen"])
        # Each pair: its chosen chat less the last line feed, and "green hat" with its end token.
        assert batch.inputs["input_ids"].shape[1] == 2 * (stock["input_ids"].shape[1] - 1 + 10)
        assert len(batch.inputs["pixel_values"]) == 2 * len(stock["pixel_values"])

    run_ranks(0, work)


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (2, {"peft_config": LoraConfig(r=4, lora_dropout=0.5, target_modules=[*LINEARS, "lm_head"])}),
        (2, {"sharding": {"cpu_offload": True, "activation_offload": True}}),
        (2, {"sharding": {"context_parallel": 2, "mlp_chunk_tokens": 32}}),
        slow(4, {"sharding": {"context_parallel": 2}}),
        slow(4, {"sharding": {"replicas": 2, "activation_checkpointing": "selective"}}),
        slow(2, {"sharding": {"compile": True}}),
    ],
    ids=["lora", "offload", "context", "two groups", "replicas", "compile"],
)
def test_with_other_options(llama, tmp_path, count, options):
    run_ranks(count, lambda: check(llama, tmp_path, DPO, **options) and None)


@pytest.mark.parametrize("family", ["bloom", slow("rwkv"), slow("qwen2_vl")])
def test_a_model_that_cannot_be_packed(tmp_path, capfd, family):
    if family == "qwen2_vl":
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0, "mrope_section": [4, 2, 2]}
        folder = tiny_vision.save_vision_model(tmp_path / "model", text={"rope_parameters": rope})
        rows = vision_pairs(tmp_path)
    else:
        folder, rows = tiny.save_model(tmp_path / "model", family), ROWS[:5]
    run_ranks(2, lambda: check(folder, tmp_path / "out", DPO, rows, data={"max_length": 1024}) and None)
    assert "not packed" in capfd.readouterr().err


@pytest.mark.parametrize("family", ["qwen3_5_text", slow("gpt_oss"), slow("mamba")])
def test_a_shared_prompt_in_layers_that_need_whole_examples(tmp_path, capfd, family):
    folder = architectures.save(tmp_path / "model", family)
    frozen, model = (AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager") for _ in range(2))
    # Here the stock Qwen3.5 in fp32 is itself 8e-5 from its gradients in fp64, and we sum in another order.
    options = {"model": model, "frozen": frozen, "tolerance": 5e-5 if family == "qwen3_5_text" else 1e-5}
    run_ranks(2, lambda: check(folder, tmp_path / "out", DPO, ROWS[:5], **options) and None)
    assert "not packed" not in capfd.readouterr().err


@pytest.mark.parametrize("case", [slow("mixed"), "nf4", slow("named nf4")])
def test_rounding_is_the_same_for_the_reference(tmp_path, case):
    """In bf16 and in NF4, the model starts level with its reference, whether or not that is named."""

    def work():
        lora = {"peft_config": LoraConfig(r=4), "sharding": {"precision": "mixed", "quantize": "nf4"}}
        options = lora if "nf4" in case else {"sharding": {"precision": "mixed"}}
        objective = DPO | {"reference": wide if "named" in case else None}
        trainer = trainer_for(wide, tmp_path / "out", objective, ROWS[:4] * 2, **options)
        trainer.train()
        first, second = lines_of(trainer)
        assert (first["rewards/margins"], first["loss"]) == (0, pytest.approx(math.log(2)))
        assert second["rewards/margins"] > 0

    wide = tiny.save_model(tmp_path / "model", hidden_size=64, head_dim=16)
    run_ranks(2, work)


def test_another_model_is_the_reference_and_never_in_memory_beside_the_policy(llama, tmp_path):
    other = tiny.save_model(tmp_path / "other", "gemma2", hidden_size=48)

    def work():
        shards, sizes = {}, []

        def watch(module, _):
            if (kind := type(module).__name__.removeprefix("FSDP")).endswith("ForCausalLM"):
                shards.setdefault(kind, module.model.layers[0].mlp.up_proj.weight.to_local().untyped_storage())
                sizes.append({name: storage.nbytes() > 0 for name, storage in shards.items()})

        trainer = trainer_for(llama, tmp_path / "watched", DPO | {"reference": other})
        shards["LlamaForCausalLM"] = trainer.model.model.layers[0].mlp.up_proj.weight.to_local().untyped_storage()
        with torch.nn.modules.module.register_module_forward_pre_hook(watch):
            trainer.train()
        assert all(sum(each.values()) == 1 for each in sizes)
        assert sizes[0]["Gemma2ForCausalLM"] and sizes[-1]["LlamaForCausalLM"]
        check(llama, tmp_path / "out", DPO | {"reference": other}, frozen=plain(other))

    run_ranks(2, work)


def test_training_on_from_an_adapter_takes_it_for_the_reference(llama, tmp_path):
    lora = LoraConfig(r=4, target_modules=LINEARS, init_lora_weights=False, lora_dropout=0.2, task_type="CAUSAL_LM")
    plain(llama, lora).save_pretrained(tmp_path / "adapter")

    def adapted(folder):
        return PeftModel.from_pretrained(plain(llama), folder, is_trainable=True).eval()

    def work():
        model, frozen = adapted(tmp_path / "adapter"), adapted(tmp_path / "adapter")
        trainer = check(tmp_path / "adapter", tmp_path / "out", DPO, model=model, frozen=frozen)
        scores = trainer.evaluate(HELD_OUT)
        trainer.save_model()
        saved = adapted(tmp_path / "out")
        assert_close(scores, pair_reference.step(saved, frozen, trainer.processing_class, HELD_OUT, **DPO), "eval_")

    run_ranks(2, work)


@pytest.mark.parametrize("objective", [OBJECTIVES[1], slow(OBJECTIVES[4])], ids=["dpo", "orpo"])
def test_evaluation_and_the_saved_model(llama, tmp_path, objective):
    """Rows that come only after training are still measured against the model that the run started with."""
    many = pair_reference.pairs(30, seed=2)  # more than one step of an evaluation

    def work():
        data = {"eval_generations": 1}
        trainer = trainer_for(llama, tmp_path, objective, eval_dataset=HELD_OUT, data=data)
        trainer.train()
        trainer.save_model()
        for rows, scores in ((HELD_OUT, trainer.evaluate()), (many, trainer.evaluate(many))):
            wanted = pair_reference.step(plain(tmp_path), plain(llama), trainer.processing_class, rows, **objective)
            assert_close(scores, wanted, "eval_")

    run_ranks(2, work)
    (answer,) = tiny.read_jsonl(tmp_path / "metrics.jsonl")[-2]["eval_generations"]
    assert answer["reference"] == HELD_OUT[0]["chosen"][-1]["content"]


@pytest.mark.parametrize("objective", [DPO, *map(slow, OBJECTIVES[1:3])], ids=["sigmoid", "hinge", "ipo"])
def test_dpo_is_trls(tmp_path, objective):
    trl = pytest.importorskip("trl")
    folder, rows = tiny.save_model(tmp_path / "model"), pair_reference.pairs(16)
    training = {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4, "max_grad_norm": 1.0}

    def ours():
        trainer = trainer_for(folder, tmp_path / "ours", objective, rows, training=training)
        trainer.train()
        return lines_of(trainer)

    def theirs():
        tokenizer = AutoProcessor.from_pretrained(folder)
        # TRL would also score the line feed after the end token.
        tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace(
            "'<|im_end|>\n' }}", "'<|im_end|>' }}{{ '\n' if add_generation_prompt or not loop.last }}"
        )
        weight = objective.get("sft_weight")
        args = trl.DPOConfig(
            str(tmp_path / "theirs"),
            **training,
            beta=objective["beta"],
            loss_type=[objective.get("loss", "sigmoid"), *["sft"] * bool(weight)],
            loss_weights=[1.0, weight] if weight else None,
            per_device_train_batch_size=4,
            train_sampling_strategy="sequential",
            num_train_epochs=1,
            lr_scheduler_type="constant",
            logging_steps=1,
            save_strategy="no",
            bf16=False,
            use_cpu=True,
        )
        table = datasets.Dataset.from_list(copy.deepcopy(rows))
        trainer = trl.DPOTrainer(plain(folder), args=args, train_dataset=table, processing_class=tokenizer)
        trainer.train()
        return lines_of(trainer)

    keys = ["loss", "grad_norm", "rewards/chosen", "rewards/margins", "rewards/accuracies", "logps/rejected"]
    lines = run_ranks(2, ours)[0], run_ranks(0, theirs)[0]
    assert len(lines[0]) == 4
    for mine, wanted in zip(*lines, strict=True):
        assert [mine[key] for key in keys] == pytest.approx([wanted[key] for key in keys], rel=1e-4, abs=2e-5)


def test_what_is_refused(llama, tmp_path):
    other = tiny.save_model(tmp_path / "other", vocab_size=260)
    tiny.byte_tokenizer(["<|tool|>"]).save_pretrained(other)
    seeing = tiny_vision.save_vision_model(tmp_path / "seeing")
    blind = tiny.save_model(tmp_path / "blind", vocab_size=263)
    tiny.byte_tokenizer(tiny_vision.QWEN_TOKENS).save_pretrained(blind)

    def work():
        with pytest.raises(UserError, match=r"another tokenizer.*'<\|tool\|>' is missing in the model's, and 259"):
            trainer_for(llama, tmp_path / "out", DPO | {"reference": other})
        with pytest.raises(UserError, match="does not make the same tokens of an image"):
            trainer_for(seeing, tmp_path / "out", DPO | {"reference": blind})
        with pytest.raises(UserError, match=r"objective\.reference: there is no folder"):
            trainer_for(llama, tmp_path / "out", DPO | {"reference": tmp_path / "none"})
        with pytest.raises(UserError, match="scores only the last answer"):
            trainer_for(llama, tmp_path / "out", DPO, data={"train_on": "all"})
        with pytest.raises(UserError, match=r"Pass data=DataConfig\(\)"):
            FSDP2Trainer(str(llama), TrainingArguments(str(tmp_path / "out")), objective="dpo")
        trainer = trainer_for(plain(llama), tmp_path / "out", DPO, ROWS[:2])
        trainer.train()
        with pytest.raises(UserError, match="Pass them as eval_dataset"):
            trainer.evaluate(HELD_OUT)

    run_ranks(0, work)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sharding",
    [{"precision": "fp32"}, {}, {"cpu_offload": True}, {"activation_offload": True}, {"compile": True}],
    ids=str,
)
def test_on_gpus(tmp_path, sharding):
    folder, other = (tiny.save_model(tmp_path / name, head_dim=width) for name, width in (("model", 64), ("other", 32)))

    def work():
        trainer = trainer_for(folder, tmp_path / "out", DPO | {"reference": other}, sharding=sharding)
        trainer.train()
        return lines_of(trainer)[0]

    def on_cpu():
        return pair_reference.step(plain(folder), plain(other), AutoProcessor.from_pretrained(folder), ROWS[:4], **DPO)

    line, wanted = run_ranks(min(torch.cuda.device_count(), 2), work, gpu=True)[0], run_ranks(0, on_cpu)[0]
    assert line["loss"] == pytest.approx(wanted["loss"], rel=1e-4 if "precision" in sharding else 5e-2)


@pytest.mark.gpu
def test_on_gpus_a_step_starts_level_and_never_waits(tmp_path):
    folder = tiny.save_model(tmp_path / "model", head_dim=64)

    def work():
        trainer = trainer_for(folder, tmp_path / "out", DPO)
        trainer.train()
        assert lines_of(trainer)[0]["rewards/margins"] == 0
        feed = part(trainer, "feed")
        step = next(iter(trainer.get_train_dataloader())).pin_memory()
        step = feed._for_objective(step, trainer.train_dataset, training=True)
        torch.cuda.set_sync_debug_mode("error")
        loss = feed.runner.train(step)["loss"]
        torch.cuda.set_sync_debug_mode("default")
        assert loss > 0

    run_ranks(min(torch.cuda.device_count(), 2), work, gpu=True)
