"""Text on checkpoints that have a vision tower, and the images of Qwen3.5 and Gemma 3, against the stock model."""

import json

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from transformers.trainer_utils import SaveStrategy

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ModelConfig, ShardingConfig
from hf_fsdp2_trainer.models.build import load_config, load_processor
from hf_fsdp2_trainer.models.families import make_codec
from hf_fsdp2_trainer.models.parts import parts_of
from hf_fsdp2_trainer.models.source import locate
from hf_fsdp2_trainer.runtime.errors import UserError
from tests import pair_reference, reference, tiny
from tests.data.support import refusal
from tests.planning.commands import plan_json
from tests.ranks import run_ranks
from tests.tiny_vision import TEXT_ONLY, config_and_processor, mixed_rows, picture, row, save_vision_model
from tests.trainer import test_preference
from tests.trainer.test_vision import Gradients, arguments, check_steps, command, greedy, losses, slow
from tests.vision_reference import assert_same_gradients, labelled, loss_and_gradients
from tests.weights import trained

WRAPPERS = ("gemma3", "qwen3_5", *TEXT_ONLY)
EVERYTHING = {"vision", "projector", "language", "embeddings"}
load = AutoModelForImageTextToText.from_pretrained


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}

    def model(family):
        if family not in made:
            made[family] = save_vision_model(tmp_path_factory.mktemp(family), family)
        return made[family]

    return model


@pytest.mark.parametrize(
    ("families", "sharding"),
    [
        (WRAPPERS, {}),
        pytest.param(("gemma4", "mistral3"), {"context_parallel": 2}, marks=pytest.mark.slow),
        pytest.param(("mistral3",), {"tensor_parallel": 2}, marks=pytest.mark.slow),
    ],
)
def test_text_is_packed_with_the_stock_gradients(tmp_path, families, sharding):
    folders = [
        save_vision_model(tmp_path / "models" / each, each, text={"num_key_value_heads": 2}) for each in families
    ]
    chats = tiny.chats(6)
    tokenised = [reference.tokenise(trained.TOKENIZER, chat) for chat in chats]
    examples = [{"input_ids": torch.tensor([ids]), "labels": torch.tensor([labels])} for ids, labels in tokenised]

    def work():
        for folder in folders:
            seen, rows = Gradients(), []
            trainer = FSDP2Trainer(
                str(folder),
                arguments(tmp_path / folder.name),
                None,
                chats,
                data=DataConfig(batch_size=6),
                sharding=ShardingConfig(**sharding),
                callbacks=[seen],
            )
            trainer.model.register_forward_pre_hook(lambda *call, rows=rows: rows.append(call[2]), with_kwargs=True)
            trainer.train()
            assert sum("labels" not in inputs for inputs in rows) == 1, f"{folder.name} is not packed"
            wanted, theirs = loss_and_gradients(load(folder), examples)
            assert losses(trainer) == pytest.approx([wanted], rel=1e-4), folder.name
            assert_same_gradients(seen.steps[0], theirs)

    run_ranks(2, work)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        case if case == ("mistral3", True) else pytest.param(*case, marks=pytest.mark.slow)
        for case in ((family, lora) for family in WRAPPERS for lora in (False, True))
    ],
)
def test_the_result_is_a_whole_checkpoint(models, tmp_path, family, lora):
    base, out = models(family), tmp_path / "out"

    def work(out, resume=None):
        adapter = LoraConfig(r=2, target_modules=["q_proj", "down_proj"]) if lora else None
        args = arguments(out, learning_rate=0.01, adam_epsilon=1e-4)
        args.save_strategy, args.save_steps = SaveStrategy.STEPS, 2
        trainer = FSDP2Trainer(str(base), args, None, trained.CHATS, data=DataConfig(batch_size=4), peft_config=adapter)
        trainer.train(resume_from_checkpoint=resume)
        trainer.save_model()
        return losses(trainer), trained.logits(trainer.model)

    curve, logits = run_ranks(2, lambda: work(out))[0]
    assert run_ranks(1, lambda: work(tmp_path / "resumed", str(out / "checkpoint-2")))[0][0] == pytest.approx(
        curve, 1e-4
    )
    before = load(base)
    for source in (out, out / "checkpoint-3"):
        folder = (
            trained.exported(source, tmp_path / f"from-{source.name}", merge=lora) if lora or source != out else out
        )
        assert load_file(folder / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
        for path in base.glob("*config.json"):
            assert "processor" in path.name or (folder / path.name).read_bytes() == path.read_bytes()
        after, report = type(before).from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        torch.testing.assert_close(trained.logits(after), logits, atol=5e-5, rtol=0)
        changed = {
            part
            for name, part in parts_of(after).items()
            if not after.get_parameter(name).equal(before.get_parameter(name))
        }
        assert changed == ({"language"} if lora else {"language", "embeddings"})
        if family not in TEXT_ONLY:
            assert AutoProcessor.from_pretrained(folder).image_processor is not None


@pytest.mark.parametrize("family", ["qwen3_5", slow("llama4")])
def test_a_language_model_that_was_loaded_without_its_tower(models, tmp_path, family):
    base = models(family)

    def work():
        trainer = trained.trainer_for(AutoModelForCausalLM.from_pretrained(base), tmp_path, packed=True)
        trainer.train()
        trainer.save_model()
        return trained.logits(trainer.model)

    logits = run_ranks(1, work)[0]
    torch.testing.assert_close(trained.logits(trained.load(tmp_path)), logits, atol=5e-5, rtol=0)


def image_steps(folder, family):
    rows = list(mixed_rows(folder, video=family != "gemma3").values())
    return [rows, [rows[1], rows[0], *[rows[0]] * (len(rows) - 2)], rows[:2]]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", slow("qwen3_5_moe"), slow("qwen3_vl_moe")])
@pytest.mark.parametrize("count", [slow(1), 2, slow(3)])
def test_images_have_the_stock_loss_and_gradients(models, tmp_path, family, count):
    folder, steps = models(family), image_steps(tmp_path, family)
    options = {"sharding": {"activation_checkpointing": "full"}, "tokens": 200}
    assert run_ranks(count, lambda: check_steps(folder, tmp_path / "out", steps, **options))[0] == EVERYTHING


@pytest.mark.parametrize(
    ("text", "options"),
    [
        pytest.param({"sliding_window": 16}, {"sharding": {"context_parallel": 2}}, marks=pytest.mark.slow),
        pytest.param({"num_key_value_heads": 2}, {"sharding": {"tensor_parallel": 2}}, marks=pytest.mark.slow),
        pytest.param({}, {"lora": LoraConfig(init_lora_weights=False)}, marks=pytest.mark.slow),
        pytest.param({}, {"sharding": {"compile": True, "activation_checkpointing": "full"}}, marks=pytest.mark.slow),
        pytest.param(  # not packed
            {
                "rope_parameters": {
                    kind: {"rope_type": "dynamic", "factor": 2.0} for kind in ("full_attention", "sliding_attention")
                }
            },
            {},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_images_of_gemma_3_beside_other_options(tmp_path, text, options):
    folder, steps = save_vision_model(tmp_path / "model", "gemma3", text=text), image_steps(tmp_path, "gemma3")
    run_ranks(2, lambda: check_steps(folder, tmp_path / "out", steps, **options))


@pytest.mark.parametrize("family", WRAPPERS)
def test_images_for_a_model_that_reads_only_text(tmp_path, family):
    config, processor = config_and_processor(family)
    config.save_pretrained(tmp_path)
    getattr(processor, "tokenizer", processor).save_pretrained(tmp_path)
    # Older releases keep the template in the processor's file alone.
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": processor.chat_template}))
    source = locate(model := ModelConfig(tmp_path))
    tokenizer = load_processor(source, model)
    assert tokenizer.chat_template == processor.chat_template
    assert make_codec(load_config(source), tokenizer, DataConfig()) is None
    message = refusal([*tiny.chats(1), row(("image", picture()), "Q")], tokenizer, on_bad_row="skip")
    assert "index 1" in message and "Qwen2-VL, Qwen2.5-VL, Qwen3-VL, Qwen3.5, Gemma 3 and SmolVLM" in message


def test_what_gemma_3_does_not_take(tmp_path):
    config, processor = config_and_processor("gemma3")
    with pytest.raises(UserError, match=r"data\.max_pixels has no effect"):
        make_codec(config, processor, DataConfig(max_pixels=1000))
    codec = make_codec(config, processor, DataConfig())
    assert "images only" in refusal([mixed_rows(tmp_path)["video"]], processor, codec=codec)


@pytest.mark.parametrize("family", [each if each == "mistral3" else slow(each) for each in WRAPPERS])
def test_plan(models, tmp_path, family):
    recipe = {"model": {"name": str(models(family))}, "data": {"train": "unread.jsonl", "max_length": 128}}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe | {"training": {"output_dir": "out"}}))
    result = plan_json(tmp_path / "recipe.yaml", "hardware.gpus=2", "hardware.memory=80GB")
    model = load(models(family))
    learning = EVERYTHING - ({"vision", "projector"} if family in TEXT_ONLY else set())
    sizes = [model.get_parameter(name).numel() for name, part in parts_of(model).items() if part in learning]
    assert (result["parameters"], result["trainable_parameters"]) == (model.num_parameters(), sum(sizes))


@pytest.mark.parametrize("family", ["gemma3", slow("qwen3_5")])
def test_pairs_of_answers_about_images(models, tmp_path, family):
    folder, rows = models(family), test_preference.vision_pairs(tmp_path, video=family != "gemma3")
    objective, data = test_preference.DPO, {"max_length": 1024}
    run_ranks(2, lambda: test_preference.check(folder, tmp_path / "out", objective, rows, data=data) and None)


@pytest.mark.parametrize("family", [each if each == "gemma3" else slow(each) for each in WRAPPERS])
def test_evaluate_gives_the_stock_answers(models, tmp_path, family):
    rows = list(mixed_rows(tmp_path, video=False).values())[: 1 if family in TEXT_ONLY else 3]
    for one in rows:
        one["messages"][1]["content"][0]["text"] = "no"
    path, folder = tiny.write_jsonl(tmp_path / "rows.jsonl", rows), models(family)
    assert command("evaluate", tmp_path, model={"name": folder}, data={"train": path, "eval": path}) == 0
    ours = [line["prediction"] for line in tiny.read_jsonl(tmp_path / "out" / "predictions.jsonl")]
    if family in TEXT_ONLY:
        tokenizer, question = AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": "What runs?"}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
        ids = load(folder).generate(**prompt, max_new_tokens=12, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        assert ours == [tokenizer.decode(ids, skip_special_tokens=True)]
    else:
        assert ours == [greedy(load(folder), AutoProcessor.from_pretrained(folder), one, 12) for one in rows]


@pytest.mark.parametrize("gpu", [slow(False), pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", WRAPPERS)
def test_mixed_precision_stays_near(tmp_path, family, gpu):
    folder = run_ranks(0, lambda: save_vision_model(tmp_path / "model", family, torch.bfloat16))[0]
    rows = tiny.chats(6) if family in TEXT_ONLY else list(mixed_rows(tmp_path, video=False).values())

    def stock():
        if family in TEXT_ONLY:
            examples = [pair_reference.model_inputs(trained.TOKENIZER, one["messages"]) for one in rows]
        else:
            examples = [labelled(AutoProcessor.from_pretrained(folder), one) for one in rows]
        loss, gradients = loss_and_gradients(load(folder, dtype=torch.float32), examples)
        return loss, torch.stack([each.norm() for each in gradients.values()]).norm().item()

    def work():
        sharding, args = ShardingConfig(precision="mixed"), arguments(tmp_path / "out", max_grad_norm=1)
        trainer = FSDP2Trainer(str(folder), args, None, rows, data=DataConfig(batch_size=6), sharding=sharding)
        trainer.train()
        return trainer.state.log_history[0]

    line = run_ranks(min(torch.cuda.device_count(), 2) if gpu else 2, work, gpu=gpu)[0]
    loss, norm = run_ranks(0, stock)[0]
    assert (line["loss"], line["grad_norm"]) == (pytest.approx(loss, rel=1e-2), pytest.approx(norm, rel=5e-2))
