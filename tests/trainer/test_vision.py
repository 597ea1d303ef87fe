"""Vision runs from end to end, held to the stock model on one example at a time."""

import json

import datasets
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback, TrainingArguments

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ModelConfig, ShardingConfig, cli
from hf_fsdp2_trainer.models.parts import parts_of
from hf_fsdp2_trainer.runtime import ranks
from tests.ranks import run_ranks
from tests.reference import assert_sharded, whole_weights
from tests.tiny import read_jsonl, save_model, write_jsonl
from tests.tiny_vision import FAMILIES, mixed_rows, picture, row, save_vision_model
from tests.vision_reference import assert_same_gradients, labelled, loss_and_gradients, stock_inputs

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: save_vision_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        grads = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
        for grad in grads.values():
            if grad.device_mesh.mesh_dim_names[-1] == "shard":  # and not split along another axis
                assert_sharded(grad, grad.device_mesh.shape[-1], grad.device_mesh.get_coordinate()[-1])
        self.steps.append({name: grad.full_tensor().clone() for name, grad in grads.items()})


def arguments(out, **changes):
    """At a rate of zero every step starts from the stock weights, so each one can be checked alone."""
    fixed = {"learning_rate": 0, "max_grad_norm": 0, "num_train_epochs": 1, "logging_steps": 1}
    return TrainingArguments(str(out), save_strategy="no", disable_tqdm=True, **fixed | changes)


def losses(trainer):
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def check_steps(folder, out, steps, *, freeze=(), lora=None, sharding=None, tokens=None):
    seen = Gradients()
    trainer = FSDP2Trainer(
        model=ModelConfig(folder, freeze=list(freeze)),
        args=arguments(out),
        train_dataset=[one for step in steps for one in step],
        data=DataConfig(batch_size=len(steps[0]), shuffle=False, micro_batch_tokens=tokens),
        sharding=ShardingConfig(**{"activation_checkpointing": "none"} | (sharding or {})),
        peft_config=lora,
        callbacks=[seen],
    )
    plain, processor = (
        AutoModelForImageTextToText.from_pretrained(folder),
        AutoProcessor.from_pretrained(folder),
    )
    if lora is not None:
        plain = get_peft_model(plain, LoraConfig(target_modules=trainer.model.peft_config["default"].target_modules))
        plain.load_state_dict(
            {name: value for name, value in whole_weights(trainer.model).items() if "lora_" in name},
            strict=False,
        )
    for name, part in parts_of(plain).items():
        if part in freeze or (part == "embeddings" and "language" in freeze):
            plain.get_parameter(name).requires_grad_(False)
    trainer.train()
    if ranks.rank() == 0:
        for step, loss, ours in zip(steps, losses(trainer), seen.steps, strict=True):
            wanted, theirs = loss_and_gradients(plain, [labelled(processor, one) for one in step])
            assert loss == pytest.approx(wanted, rel=1e-4)
            assert_same_gradients(ours, theirs)
    return {parts_of(plain)[name] for step in seen.steps for name, grad in step.items() if grad.any()}


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=pytest.mark.slow), 3])
def test_qwen2_vl_has_the_stock_loss_and_gradients(count, models, tmp_path):
    rows = mixed_rows(tmp_path)
    mixes = ["image text text", "text text text", "video images text", "both image video", "both"]
    steps = [[rows[name] for name in mix.split()] for mix in mixes]
    full, everything = {"activation_checkpointing": "full"}, {"vision", "projector", "language", "embeddings"}
    cases = [
        ({}, everything),
        ({"sharding": full | {"cpu_offload": True}, "tokens": 90}, everything),
        ({"sharding": full, "freeze": ["vision"]}, everything - {"vision"}),
        ({"freeze": ["vision", "language"], "tokens": 90}, {"projector"}),
        ({"lora": LoraConfig(init_lora_weights=False)}, {"language"}),
        (
            {"sharding": full, "lora": LoraConfig(target_modules=["qkv", "q_proj"], init_lora_weights=False)},
            {"vision", "language"},
        ),
    ]

    def work():
        for number, (options, learning) in enumerate(cases):
            assert check_steps(models["qwen2_vl"], tmp_path / f"out{number}", steps, **options) == learning

    run_ranks(count, work)


@pytest.mark.parametrize("count", [slow(1), 2, slow(3)])
def test_the_other_families_in_the_mixed_case(count, models, tmp_path):
    def work():
        for family in FAMILIES[1:]:
            own = [one for name, one in rows.items() if family != "smolvlm" or name not in ("video", "both")]
            recompute = {"activation_checkpointing": "selective" if count == 2 else "full"}
            check_steps(models[family], tmp_path / family, [own, own[:2]], sharding=recompute, tokens=160)

    rows = mixed_rows(tmp_path)
    run_ranks(count, work)


def test_the_model_type_of_smolvlm2(tmp_path):
    rows = list(mixed_rows(tmp_path, video=False).values())
    folder = save_vision_model(tmp_path / "model", "smolvlm2")
    run_ranks(2, lambda: check_steps(folder, tmp_path / "out", [rows[:2], rows[2:]]))


def test_replicas_in_the_mixed_case(models, tmp_path):
    rows = mixed_rows(tmp_path)
    steps = [[rows["both"], *[rows["text"]] * 7]]
    run_ranks(4, lambda: check_steps(models["qwen3_vl"], tmp_path, steps, sharding={"replicas": 2}, tokens=101))


def test_a_collator_of_the_users_own(models, tmp_path):
    folder, rows = models["qwen2_vl"], list(mixed_rows(tmp_path).values())
    rows.append(rows[0])

    def work():
        processor, seen = AutoProcessor.from_pretrained(folder), Gradients()
        model = AutoModelForImageTextToText.from_pretrained(folder)
        examples = [labelled(processor, one) for one in rows]
        wanted, theirs = loss_and_gradients(model, examples)
        model.zero_grad()
        batches = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
        trainer = FSDP2Trainer(
            model=model,
            args=arguments(tmp_path, gradient_accumulation_steps=3, remove_unused_columns=False, **batches),
            train_dataset=rows,
            data_collator=lambda batch: labelled(processor, batch[0]),
            callbacks=[seen],
        )
        trainer.train()
        if not trainer.model_accepts_loss_kwargs:  # the stock Trainer then takes the mean of the batches' means
            plain = AutoModelForImageTextToText.from_pretrained(folder)
            mean = sum(plain(**inputs).loss for inputs in examples) / len(examples)
            mean.backward()
            wanted, theirs = mean.item(), {name: weight.grad for name, weight in plain.named_parameters()}
        assert losses(trainer) == pytest.approx([wanted], rel=1e-4)
        assert_same_gradients(seen.steps[0], theirs)
        assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(wanted, rel=0.05)

    run_ranks(2, work)


@pytest.mark.parametrize("precision", ["mixed", slow("bf16")])
def test_low_precision_stays_near(precision, models, tmp_path):
    rows = list(mixed_rows(tmp_path).values())

    def work():
        for family in FAMILIES:
            own = rows[:3] if family == "smolvlm" else rows
            trainer = FSDP2Trainer(
                model=models[family],
                args=arguments(tmp_path / family),
                train_dataset=own,
                data=DataConfig(micro_batch_tokens=160),
                sharding=ShardingConfig(precision=precision, activation_offload=True),
            )
            trainer.train()
            plain = AutoModelForImageTextToText.from_pretrained(models[family])
            processor = AutoProcessor.from_pretrained(models[family])
            wanted, _ = loss_and_gradients(plain, [labelled(processor, one) for one in own])
            assert losses(trainer) == pytest.approx([wanted], rel=5e-3)

    run_ranks(2, work)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_result_loads_plainly_with_the_trained_logits_and_limits(family, models, tmp_path):
    rows, out = mixed_rows(tmp_path, video=False), tmp_path / "out"
    rates = {"vision": 1e-4, "projector": 1e-3}

    def work():
        trainer = FSDP2Trainer(
            model=ModelConfig(models[family], learning_rates=rates),
            args=arguments(out, learning_rate=1e-2, lr_scheduler_type="constant"),
            train_dataset=list(rows.values()),
            data=DataConfig(max_pixels=4096 if family != "smolvlm" else 256),
        )
        trainer.train()
        trainer.save_model()
        with torch.no_grad():
            return trainer.model(**stock_inputs(trainer.processing_class, rows["images"])).logits

    logits = run_ranks(2, work)[0]
    model, info = AutoModelForImageTextToText.from_pretrained(out, output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(model(**stock_inputs(AutoProcessor.from_pretrained(out), rows["images"])).logits, logits)
    names = [
        {key for file in place.glob("*.safetensors") for key in load_file(file)} for place in (out, models[family])
    ]
    assert names[0] == names[1]
    # Adam's first step moves a weight by its learning rate.
    base, moved = AutoModelForImageTextToText.from_pretrained(models[family]), {}
    for name, part in parts_of(base).items():
        step = (model.get_parameter(name) - base.get_parameter(name)).abs().max().item()
        moved[part] = max(moved.get(part, 0), step)
    assert moved == pytest.approx(rates | {"language": 1e-2, "embeddings": 1e-2}, rel=0.01)


def command(name, folder, count=2, *flags, **recipe):
    """The exit code of `hf-fsdp2 NAME` on this recipe, which has to be the same on every rank."""
    recipe["training"] = {"output_dir": str(folder / "out"), **recipe.get("training", {})}
    (folder / "recipe.yaml").write_text(json.dumps(recipe, default=str))
    (code,) = set(run_ranks(count, lambda: cli.run([name, str(folder / "recipe.yaml"), *flags])))
    return code


def test_chartqa_in_parquet_trains_from_a_recipe(models, tmp_path):
    table = {
        "image": [picture(60 + 5 * at, 56, at).convert("RGBA") for at in range(40)],
        "query": [f"What is bar {at}?" for at in range(40)],
        "label": [[str(at), "other"] for at in range(40)],
        "human_or_machine": [0] * 40,
    }
    chartqa = datasets.Dataset.from_dict(table).cast_column("image", datasets.Image())
    chartqa.to_parquet(tmp_path / "chartqa" / "train.parquet")
    data = {
        "train": {"path": tmp_path / "chartqa", "split": "train[:10%]"},
        "columns": {"prompt": "query", "completion": "label", "images": "image"},
        "system": "Be brief.",
    }
    assert command("train", tmp_path, model={"name": models["qwen2_vl"]}, data=data) == 0

    processor, examples = AutoProcessor.from_pretrained(models["qwen2_vl"]), []
    for at in range(4):
        table["image"][at].save(tmp_path / "one.png")
        one = row(("image", tmp_path / "one.png"), table["query"][at], answer=str(at))
        one["messages"].insert(0, {"role": "system", "content": [{"type": "text", "text": "Be brief."}]})
        examples.append(labelled(processor, one))
    wanted, _ = loss_and_gradients(AutoModelForImageTextToText.from_pretrained(models["qwen2_vl"]), examples)
    (line,) = read_jsonl(tmp_path / "out" / "metrics.jsonl")
    assert (line["examples"], line["loss"]) == (4, pytest.approx(wanted, rel=1e-4))


def test_a_page_scan_trains_with_the_defaults(models, tmp_path, capfd):
    picture(2550, 3300).convert("1").save(tmp_path / "page.tif", compression="group4")
    rows = [{"image": "page.tif", "prompt": "Read it.", "completion": "Dear reader"}]
    data = {"train": write_jsonl(tmp_path / "rows.jsonl", rows)}
    assert command("train", tmp_path, 1, model={"name": models["qwen2_vl"]}, data=data) == 0
    assert capfd.readouterr().err.count("max_pixels is lowered") == 1
    (line,) = read_jsonl(tmp_path / "out" / "metrics.jsonl")
    assert 2900 < line["tokens"] < 4096
    assert line["label_tokens"] == len("Dear reader") + 1


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
def test_image_tokens_are_never_labels_and_never_cut(family, models, tmp_path, capfd):
    picture(128, 128).save(tmp_path / "a.png")
    image = ("image", str(tmp_path / "a.png"))
    rows = [{"messages": row(image, "Hm?")["messages"] + row("x" * pad, image)["messages"]} for pad in range(0, 70, 5)]
    data = {"train": write_jsonl(tmp_path / "rows.jsonl", rows), "train_on": "all", "max_length": 110}
    assert command("inspect", tmp_path, 0, "--json", model={"name": models[family]}, data=data) == 0
    processor = AutoProcessor.from_pretrained(models[family])
    lines = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
    assert {line["images"] for line in lines} == {1, 2}
    for line in lines:
        assert line["input_ids"].count(processor.image_token_id) == line["images"] * (20 if family == "smolvlm" else 16)
        assert processor.image_token_id not in line["labels"]


def test_bad_images_are_named_before_training(models, tmp_path, capfd):
    picture().save(tmp_path / "good.png")
    picture().save(tmp_path / "form.pdf")
    picture().save(tmp_path / "fax.tif", save_all=True, append_images=[picture()])
    picture(600, 600).save(tmp_path / "large.png")
    (tmp_path / "noise.png").write_bytes(b"noise")
    (tmp_path / "vast.pgm").write_bytes(b"P5 13000 13000 255 ")
    good = {"prompt": "<image>What?", "completion": "That.", "images": ["good.png"]}
    cases = [
        ({"images": ["gone.png"]}, "gone.png is not there"),
        ({"images": ["noise.png"]}, "noise.png is damaged"),
        ({"images": ["form.pdf"]}, "form.pdf is a PDF"),
        ({"images": ["fax.tif"]}, "fax.tif is a TIFF of 2 pages"),
        ({"images": ["vast.pgm"]}, "vast.pgm is 13000 x 13000"),
        ({"prompt": "<image><image>What?"}, "2 <image> markers"),
        ({"prompt": "What?", "images": ["large.png"] * 2}, "large.png"),
    ]
    for change, message in cases:
        data = {"train": write_jsonl(tmp_path / "rows.jsonl", [good, good | change]), "max_length": 200}
        assert command("train", tmp_path, model={"name": models["qwen2_vl"]}, data=data) == 2
        said = capfd.readouterr().err
        assert "rows.jsonl, line 2" in said and message in said and "Traceback" not in said, said

    data = {"train": write_jsonl(tmp_path / "rows.jsonl", [good] * 30), "on_bad_row": "skip"}
    assert command("train", tmp_path, model={"name": save_model(tmp_path / "text")}, data=data) == 2
    assert "image" in capfd.readouterr().err
    assert not (tmp_path / "out" / "metrics.jsonl").exists()


@pytest.mark.parametrize("workers", [slow(0), 1])
def test_damage_that_shows_only_at_decoding(workers, models, tmp_path, capfd):
    rows = mixed_rows(tmp_path, video=False)
    (tmp_path / "cut.png").write_bytes((tmp_path / "0.png").read_bytes()[:-400])
    good = [rows["text"]] * 19 + [rows["images"]] + [rows["text"]] * 19
    every = [*good[:30], row(("image", "cut.png"), "What?"), *good[30:], row(("image", "gone.png"), "What?")]
    folder = models["qwen2_vl"]
    data = {"train": write_jsonl(tmp_path / "rows.jsonl", every[:-1]), "batch_size": 20, "shuffle": False}
    recipe = {"model": {"name": folder}, "training": {"learning_rate": 0, "dataloader_num_workers": workers}}
    assert command("train", tmp_path, data=data, **recipe) == 2
    assert "rows.jsonl, line 31: image cut.png is damaged" in capfd.readouterr().err

    write_jsonl(tmp_path / "rows.jsonl", every)
    recipe["training"]["output_dir"] = tmp_path / "skipping"
    assert command("train", tmp_path, data=data | {"on_bad_row": "skip"}, **recipe) == 0
    said = capfd.readouterr().err
    assert "line 31: image cut.png" in said and "line 41: image gone.png" in said
    lines = read_jsonl(tmp_path / "skipping" / "metrics.jsonl")
    assert [line["examples"] for line in lines] == [20, 19]
    model, processor = (
        AutoModelForImageTextToText.from_pretrained(folder),
        AutoProcessor.from_pretrained(folder),
    )
    assert lines[1]["loss"] == pytest.approx(model(**labelled(processor, rows["text"])).loss.item(), rel=1e-4)


def greedy(model, processor, one, room):
    if hasattr(processor, "image_processor"):
        inputs = stock_inputs(processor, one, prompt_only=True)
    else:
        inputs = processor.apply_chat_template(one["messages"][:-1], add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=room, do_sample=False)
    return processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()


@pytest.mark.parametrize("family", ["qwen2_vl", slow("qwen2_5_vl"), slow("qwen3_vl"), "smolvlm"])
def test_evaluate_gives_the_stock_answers_of_a_base_and_of_its_adapter(family, models, tmp_path):
    rows = list(mixed_rows(tmp_path, video=family != "smolvlm").values())
    for one in rows:
        one["messages"][1]["content"][0]["text"] = "no"
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    recipe = {
        "model": {"name": models[family]},
        "lora": {"init_lora_weights": False},
        "data": {"train": path, "eval": path, "eval_generations": 2},
    }
    model, processor = (
        AutoModelForImageTextToText.from_pretrained(models[family]),
        AutoProcessor.from_pretrained(models[family]),
    )
    assert command("evaluate", tmp_path, **recipe) == 0
    before = [line["prediction"] for line in read_jsonl(tmp_path / "out" / "predictions.jsonl")]
    assert before == [greedy(model, processor, one, 12) for one in rows]
    assert command("train", tmp_path, **recipe) == 0
    assert command("evaluate", tmp_path, 2, f"model.name={tmp_path / 'out'}", **recipe) == 0
    after = [line["prediction"] for line in read_jsonl(tmp_path / "out" / "predictions.jsonl")]
    model = PeftModel.from_pretrained(model, tmp_path / "out")
    assert before != after == [greedy(model, processor, one, 12) for one in rows]


def test_evaluate_scores_a_text_result_against_every_reference(tmp_path, capfd):
    taught = write_jsonl(tmp_path / "train.jsonl", [{"prompt": "How many?", "completion": "50"}] * 2)
    references = [["7", "50"], ["51"], ["60"]]
    asked = write_jsonl(tmp_path / "eval.jsonl", [{"prompt": "How many?", "completion": one} for one in references])
    recipe = {"model": {"name": save_model(tmp_path / "model")}, "data": {"train": taught}}
    assert command("evaluate", tmp_path, **recipe) == 2
    assert "Set data.eval" in capfd.readouterr().err
    assert command("train", tmp_path, 1, training={"learning_rate": 0.02, "max_steps": 15}, **recipe) == 0
    capfd.readouterr()
    flags = ["--json", f"model.name={tmp_path / 'out'}", f"data.eval={asked}"]
    assert command("evaluate", tmp_path, 2, *flags, **recipe) == 0
    summary = json.loads(capfd.readouterr().out)
    assert (summary["examples"], summary["exact_match"], summary["relaxed_accuracy"]) == (3, 1 / 3, 2 / 3)
    lines = read_jsonl(tmp_path / "out" / "predictions.jsonl")
    assert [(line["prediction"], line["references"]) for line in lines] == [("50", one) for one in references]


def test_evaluate_stops_at_or_skips_an_image_that_does_not_decode(models, tmp_path, capfd):
    picture().save(tmp_path / "a.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:-400])
    rows = [{"image": name, "prompt": "?", "completion": "1"} for name in ["cut.png", *["a.png"] * 19]]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    recipe = {"model": {"name": models["qwen2_vl"]}, "data": {"train": path, "eval": path}}
    assert command("evaluate", tmp_path, **recipe) == 2
    assert command("evaluate", tmp_path, 1, "data.on_bad_row=skip", **recipe) == 0
    assert capfd.readouterr().err.count("line 1: image cut.png is damaged") == 2
    assert len(read_jsonl(tmp_path / "out" / "predictions.jsonl")) == 19


@pytest.mark.slow
def test_real_smolvlm_has_the_stock_first_losses(tmp_path):
    from hf_fsdp2_trainer.recipe.loading import bundled

    charts = bundled("recipes") / "data" / "charts"
    rows = [row(("image", str(charts / f"00{at}.png")), "What is it?", answer="A bar chart.") for at in range(3)]
    rows.insert(1, row("What is two and two?", answer="Four."))

    def work():
        trainer = FSDP2Trainer(
            model=SMOLVLM,
            args=arguments(tmp_path, learning_rate=1e-3, lr_scheduler_type="constant", optim="sgd"),
            train_dataset=rows,
            data=DataConfig(batch_size=2, shuffle=False, max_pixels=512 * 512),
            sharding=ShardingConfig(activation_checkpointing="none"),
        )
        trainer.train()
        return losses(trainer)

    ours = run_ranks(2, work)[0]
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False, size={"longest_edge": 512})
    optimizer, theirs = torch.optim.SGD(model.parameters(), 1e-3), []
    for step in (rows[:2], rows[2:]):
        theirs.append(loss_and_gradients(model, [labelled(processor, one) for one in step])[0])
        optimizer.step()
    print(ours, theirs)
    assert ours == pytest.approx(theirs, rel=1e-4)
