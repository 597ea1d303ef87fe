"""`model.add_tokens` and `model.tokenizer` in whole runs, against plain transformers and PEFT."""

import copy
import gc
import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    TrainingArguments,
    set_seed,
)

from hf_fsdp2_trainer import DataConfig, ModelConfig, ObjectiveConfig, ShardingConfig, Trainer
from hf_fsdp2_trainer.commands import evaluate, export
from hf_fsdp2_trainer.models.names import plain_name
from hf_fsdp2_trainer.recipe.loading import load_recipe
from hf_fsdp2_trainer.runtime.errors import UserError
from tests import pair_reference, reference, tiny, tiny_vision, vision_reference
from tests.checkpoint import runs
from tests.parts import part
from tests.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = ["<|tool|>", "<|done|>"]
TOKENIZER = tiny.byte_tokenizer(TOKENS)
NEW = [259, 260]
RATE, EPS, STEPS = 0.01, 1e-4, 3
load = AutoModelForCausalLM.from_pretrained


def chats(count):
    rows = tiny.chats(count)
    for question, answer in (row["messages"] for row in rows):
        question["content"] += TOKENS[1]
        answer["content"] = f"{TOKENS[0]}{answer['content']}{TOKENS[1]}"
    return rows


CHATS = chats(4 * STEPS)
EXAMPLES = [reference.tokenise(TOKENIZER, row) for row in CHATS]


def trainer_for(model, out, *, rows=CHATS, packed=True, tokenizer=None, bf16=False, **options):
    gc.freeze()  # each train() collects garbage, which takes longer than these runs do
    settings = {"max_steps": STEPS, "learning_rate": RATE, "adam_epsilon": EPS, "lr_scheduler_type": "constant"}
    settings |= {"logging_steps": 1, "disable_tqdm": True, "use_cpu": True, "bf16": bf16}
    if packed:
        data = DataConfig(batch_size=4, shuffle=False)
        return Trainer(model, TrainingArguments(out, **settings), None, rows, None, tokenizer, data=data, **options)
    args = TrainingArguments(out, train_sampling_strategy="sequential", **settings)
    args.per_device_train_batch_size = 4 // args.world_size
    rows = [{"input_ids": ids, "labels": labels} for ids, labels in EXAMPLES]
    return Trainer(model, args, DataCollatorForSeq2Seq(TOKENIZER), rows, None, tokenizer, **options)


def trained(trainer):
    """The weights at the start, and each step's loss and gradient norm."""
    start = reference.whole_weights(trainer.model)
    trainer.train()
    trainer.save_model()
    return start, [(line["loss"], line["grad_norm"]) for line in trainer.state.log_history if "loss" in line]


def plain_start(base, start, kind=AutoModelForCausalLM, new=NEW):
    """The base model, resized by transformers, with the run's new rows once they are seen to lie near the mean."""
    model = kind.from_pretrained(base, attn_implementation="eager")
    model.resize_token_embeddings(max(new[-1] + 1, model.get_input_embeddings().num_embeddings), mean_resizing=False)
    ends = {
        weight for end in (model.get_input_embeddings(), model.get_output_embeddings()) for weight in end.parameters()
    }
    start = {plain_name(name): weight for name, weight in start.items()}
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight in ends:
                old, rows = weight[: new[0]].float(), start[name][new]
                assert ((rows - old.mean(0)).abs() <= 0.05 * old.std(0)).all(), name
                assert not rows[0].equal(rows[1]) or not old.any()
                weight[new] = rows
            assert weight.equal(start[name]), name
    return model


def plain_curve(model):
    """Trains the model. A backward pass in this process would break those of the ranks that it forks later."""
    curve, weights = run_ranks(0, lambda: (_train_plainly(model), model.state_dict()))[0]
    model.load_state_dict(weights)
    return curve


def _train_plainly(model):
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer, curve = torch.optim.AdamW(weights, lr=RATE, eps=EPS, weight_decay=0), []
    for step in range(STEPS):
        loss = reference.mean_loss(model, EXAMPLES[4 * step : 4 * step + 4], backward=True)
        curve.append((loss, torch.nn.utils.clip_grad_norm_(weights, 1.0).item()))
        optimizer.step()
        optimizer.zero_grad()
    return curve


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([EXAMPLES[0][0]]), use_cache=False).logits


def exported(source, name, **options):
    export.run(source, out := source.parent / name, **options)
    return out


def assert_on_disk(out, model):
    """Every way from a run to a folder gives this model's logits and the tokenizer, with none of our code."""
    checkpoint = out / f"checkpoint-{STEPS}"
    folders = [out, exported(checkpoint, "exported")]
    if (out / "adapter_config.json").exists():
        folders += [exported(out, f"{out.name}-merged", merge=True), exported(checkpoint, "merged", merge=True)]
    for folder in folders:
        kind = AutoPeftModelForCausalLM if (folder / "adapter_config.json").exists() else AutoModelForCausalLM
        torch.testing.assert_close(logits(kind.from_pretrained(folder)), logits(model), atol=2e-4, rtol=0)
        assert AutoTokenizer.from_pretrained(folder).encode("".join(TOKENS)) == NEW, folder


BOTH_ENDS = {"model.embed_tokens": NEW, "lm_head": NEW}
TIED, SPARE = {"tie_word_embeddings": True}, {"vocab_size": 264}
# The model, what `lora` says (None is no adapter), and what plain PEFT needs to be told as well.
CASES = {
    "full": ({}, None, None),
    "full, tied, one spare row": (TIED | {"vocab_size": 260}, None, None),
    "lora": ({}, {}, BOTH_ENDS),
    "lora, tied, spare rows": (TIED | SPARE, {}, NEW),
    "lora, scaled embeddings": (TIED | {"family": "gemma"}, {}, NEW),
    "lora, a head with a bias": (SPARE | {"family": "phi"}, {}, BOTH_ENDS),
    "lora, a bias that grows": ({"family": "phi"}, {}, BOTH_ENDS),
    "lora, more rows": (
        {},
        {"trainable_token_indices": [256, 258]},
        BOTH_ENDS | {"model.embed_tokens": [256, 258, *NEW]},
    ),
    "lora, the whole head": ({}, {"modules_to_save": ["lm_head"]}, {"model.embed_tokens": NEW}),
    "lora, both ends whole": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, None),
}


def save_base(folder, **changes):
    tiny.save_model(folder, **changes)
    if changes.get("family") == "phi":
        model = load(folder)
        torch.nn.init.normal_(model.lm_head.bias)
        model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("count", "options", "names"),
    [
        (3, {}, [*CASES][1:4]),
        (2, {"packed": False}, ["lora, a head with a bias"]),
        (2, {"sharding": ShardingConfig(context_parallel=2)}, ["lora, scaled embeddings"]),
        pytest.param(3, {}, ["full", *[*CASES][4:]], marks=pytest.mark.slow),
        pytest.param(2, {"packed": False}, [*CASES], marks=pytest.mark.slow),
        pytest.param(
            4, {"sharding": ShardingConfig(replicas=2, cpu_offload=True)}, [*CASES][1:4], marks=pytest.mark.slow
        ),
    ],
)
def test_a_run_is_that_of_the_resized_model(tmp_path, count, options, names):
    bases = {name: save_base(tmp_path / name / "base", **CASES[name][0]) for name in names}

    def lora(name, **more):
        return LoraConfig(r=2, target_modules=["q_proj"], **CASES[name][1] | more)

    def work(name):
        adapter = None if CASES[name][1] is None else lora(name)
        model = ModelConfig(bases[name], add_tokens=TOKENS)
        return trained(trainer_for(model, tmp_path / name / "out", peft_config=adapter, **options))

    results = run_ranks(count, lambda: [work(name) for name in names])[0]
    for name, (start, curve) in zip(names, results, strict=True):
        model, out = plain_start(bases[name], start), tmp_path / name / "out"
        if CASES[name][1] is not None:
            set_seed(42)
            model = get_peft_model(model, lora(name, trainable_token_indices=CASES[name][2]))
            if "whole" not in name:
                files = [*out.glob("*.safetensors"), *out.glob("checkpoint-*/*.safetensors")]
                shapes = [each.shape for file in files for each in load_file(file).values() if each.ndim > 1]
                assert max(shape.numel() for shape in shapes) <= 4 * 32, name
        torch.testing.assert_close(
            curve, plain_curve(model), rtol=1e-4, atol=0, msg=lambda text, n=name: f"{n}: {text}"
        )
        assert_on_disk(out, model)


def write_recipe(folder, rows, **model):
    tiny.write_jsonl((path := runs.write_recipe(folder, **model)).with_name("train.jsonl"), rows)
    recipe = json.loads(path.read_text())
    recipe["model"]["add_tokens"], recipe["data"]["eval"] = TOKENS, "train.jsonl"
    recipe["training"] |= {"eval_strategy": "no", "learning_rate": RATE}
    path.write_text(json.dumps(recipe | {"lora": {"r": 8}}))
    return path


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ({}, []),
        (TIED, []),
        pytest.param({}, ["sharding.quantize=nf4", "sharding.precision=mixed"], marks=pytest.mark.slow),
        pytest.param(TIED, ["sharding.precision=bf16", "training.optim=adamw_torch_8bit"], marks=pytest.mark.slow),
    ],
)
def test_an_adapter_learns_to_write_a_new_token(tmp_path, model, overrides):
    """Then it is evaluated and trained on, by a recipe that no longer names the tokens."""
    answers = {"g" * 20: "<|tool|>a", "s" * 20: "b<|done|>"}
    rows = [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in answers.items()
    ]
    recipe, out = write_recipe(tmp_path, rows, **model), tmp_path / "out"
    base = load(tmp_path / "base")
    base.model.norm.weight.data *= 4  # so that the frozen rows of the head can give large logits, as in a real model
    base.save_pretrained(tmp_path / "base")
    later = [f"model.name={out}", "model.add_tokens=[]", "lora=null", *overrides]

    def work():
        runs.run(recipe, out, "training.max_steps=50", *overrides)
        evaluate.run(load_recipe(recipe, later))
        runs.run(recipe, tmp_path / "more", "training.max_steps=1", "training.warmup_steps=0", *later)
        with pytest.raises(UserError, match=r"no row for the new token 261(.|\n)*--merge"):
            runs.make(recipe, tmp_path / "no", *later, "model.add_tokens=[<|third|>]")

    run_ranks(1, work)
    assert [line["prediction"] for line in tiny.read_jsonl(out / "predictions.jsonl")] == [*answers.values()]
    first, second = (
        [line["loss"] for line in runs.metrics(each) if "loss" in line] for each in (out, tmp_path / "more")
    )
    assert second[0] == pytest.approx(first[-1], abs=0.02) and first[-1] < first[0] / 10
    before, after = runs.result(out), runs.result(tmp_path / "more")
    assert before.keys() == after.keys() and not any(before[key].equal(after[key]) for key in before if "tokens" in key)
    merged = exported(out, "merged", merge=True)
    tokenizer = AutoTokenizer.from_pretrained(merged)
    for plain in (load(merged), AutoPeftModelForCausalLM.from_pretrained(out)):
        assert plain.config.tie_word_embeddings == bool(model)
        for row in rows:
            prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True, return_tensors="pt")
            written = plain.generate(**prompt, max_new_tokens=5)[0, prompt["input_ids"].shape[1] :]
            assert tokenizer.decode(written) == f"{row['messages'][1]['content']}<|im_end|>"


@pytest.mark.parametrize("overrides", [["sharding.quantize=nf4"], pytest.param(["lora=null"], marks=pytest.mark.slow)])
def test_a_resume_on_other_ranks_keeps_the_curve(tmp_path, overrides):
    recipe, whole, cut = write_recipe(tmp_path, chats(8)), tmp_path / "whole", tmp_path / "cut"

    def finish():
        runs.run(recipe, whole, *overrides)
        with pytest.raises(UserError, match=r"model\.add_tokens was"):
            runs.run(recipe, cut, *overrides, f"model.add_tokens={TOKENS[::-1]}")
        runs.run(recipe, cut, *overrides)

    run_ranks(3, lambda: runs.run(recipe, cut, *overrides, stop_at=2))
    run_ranks(1, finish)
    runs.assert_close_run(cut, whole)
    torch.testing.assert_close(runs.result(cut), runs.result(whole), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("rows", "size"), [(259, 264), pytest.param(272, 261, marks=pytest.mark.slow)])
def test_an_adapter_that_holds_resized_embeddings_is_trained_on(tmp_path, rows, size):
    model = load(base := tiny.save_model(tmp_path / "base", vocab_size=rows))
    model.resize_token_embeddings(size, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    TOKENIZER.save_pretrained(tmp_path / "adapter")
    out = tmp_path / "out"
    _, curve = run_ranks(2, lambda: trained(trainer_for(str(tmp_path / "adapter"), out, packed=False)))[0]
    torch.testing.assert_close(curve, plain_curve(model), rtol=1e-4, atol=0)
    merged = exported(out, "merged", merge=True)
    torch.testing.assert_close(logits(load(merged)), logits(model), atol=2e-4, rtol=0)
    assert len(AutoTokenizer.from_pretrained(merged)) == len(AutoTokenizer.from_pretrained(base)) + 2


def test_another_tokenizer_and_one_from_python_give_the_same_run(tmp_path):
    base = tiny.save_model(tmp_path / "base")
    tiny.byte_tokenizer(TOKENS[:1]).save_pretrained(tmp_path / "tokenizer")
    added, other = ModelConfig(base, add_tokens=TOKENS), ModelConfig(base, tokenizer=tmp_path / "tokenizer")

    def work():
        with pytest.raises(UserError, match=r"processing_class does not fit.*'<\|tool\|>' is 260 in it, and 259"):
            trainer_for(added, tmp_path / "no", tokenizer=tiny.byte_tokenizer(TOKENS[::-1]))
        other.add_tokens = TOKENS[1:]
        ways = [(added, None), (added, tiny.byte_tokenizer()), (other, None)]
        return [trained(trainer_for(model, tmp_path / str(at), tokenizer=own)) for at, (model, own) in enumerate(ways)]

    (start, curve), *others = run_ranks(1, work)[0]
    assert [theirs for _, theirs in others] == [curve, curve]
    plain_curve(model := plain_start(base, start))
    assert_on_disk(tmp_path / "2", model)


@pytest.mark.parametrize("family", ["qwen2_vl", pytest.param("smolvlm", marks=pytest.mark.slow)])
def test_a_vision_model(tmp_path, family):
    base, out = tiny_vision.save_vision_model(tmp_path / "base", family), tmp_path / "out"
    processor = AutoProcessor.from_pretrained(base)
    processor.tokenizer.add_tokens(TOKENS[:1], special_tokens=True)
    copy.deepcopy(processor.tokenizer).save_pretrained(tmp_path / "tokenizer")
    processor.tokenizer.add_tokens(TOKENS[1:], special_tokens=True)
    tiny_vision.picture().save(tmp_path / "a.png")
    row = tiny_vision.row(("image", str(tmp_path / "a.png")), "What?", answer="".join(TOKENS))
    model = ModelConfig(base, tokenizer=tmp_path / "tokenizer", add_tokens=TOKENS[1:])

    def work():
        trainer = trainer_for(model, out, rows=[row] * 4, peft_config=LoraConfig(r=2))
        return *trained(trainer), trainer.evaluate([row])["eval_loss"]

    start, curve, last = run_ranks(2, work)[0]
    new, kind = processor.tokenizer.convert_tokens_to_ids(TOKENS), AutoModelForImageTextToText
    plain = plain_start(base, start, kind, new)
    assert plain(**vision_reference.labelled(processor, row)).loss.item() == pytest.approx(curve[0][0], rel=1e-4)
    merged = exported(out, "merged", merge=True)
    loss = kind.from_pretrained(merged)(**vision_reference.labelled(AutoProcessor.from_pretrained(merged), row)).loss
    assert loss.item() == pytest.approx(last, rel=1e-4) and last < curve[0][0]


def test_dpo_measures_against_the_model_with_its_new_rows(tmp_path):
    base, rows = tiny.save_model(tmp_path / "base"), pair_reference.pairs(4 * STEPS)
    for row in rows:
        row["chosen"][-1] = row["chosen"][-1] | {"content": TOKENS[0] + row["chosen"][-1]["content"]}
    model, lora = ModelConfig(base, add_tokens=TOKENS), LoraConfig(r=2, target_modules=["q_proj"])

    def work():
        with pytest.raises(UserError, match=r"'<\|tool\|>' is 259 in the model's, and missing in the reference's"):
            trainer_for(model, tmp_path / "no", rows=rows, objective=ObjectiveConfig("dpo", reference=str(base)))
        trainer = trainer_for(model, tmp_path / "out", rows=rows, peft_config=lora, objective=ObjectiveConfig("dpo"))
        return *trained(trainer), trainer.evaluate(rows[::-3])["eval_loss"]  # pairs that need the reference again

    start, _, loss = run_ranks(2, work)[0]
    result = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out").requires_grad_(False)
    expected = pair_reference.step(result, plain_start(base, start), TOKENIZER, rows[::-3], "dpo", 0.1)["loss"]
    assert loss == pytest.approx(expected, rel=1e-4) and loss < 0.69


@pytest.mark.slow
def test_under_the_stock_precision(tmp_path):
    """PEFT keeps the rows in fp32, beside matrices in bf16."""
    base, out = tiny.save_model(tmp_path / "base", dtype=torch.bfloat16), tmp_path / "out"

    def work():
        model, lora = ModelConfig(base, add_tokens=TOKENS), LoraConfig(r=2)
        return trained(trainer_for(model, out, packed=False, peft_config=lora, bf16=True))

    start, curve = run_ranks(2, work)[0]
    with torch.no_grad():
        assert curve[0][0] == pytest.approx(reference.mean_loss(plain_start(base, start), EXAMPLES[:4]), rel=0.01)
    rows = [weight for name, weight in start.items() if "tokens_delta" in name]
    saved = [weight for name, weight in runs.result(out).items() if "tokens_delta" in name]
    assert len(saved) == 2 and not any(old.equal(new) for old in rows for new in saved)


@pytest.mark.slow
def test_a_classifier_has_new_rows_in_its_embeddings_alone(tmp_path):
    base, out = tiny.save_model(tmp_path / "base"), tmp_path / "out"
    AutoModelForSequenceClassification.from_pretrained(base).save_pretrained(base)
    rows = [{"input_ids": [1, NEW[number % 2]], "labels": number % 2} for number in range(8)]

    def work():
        args = TrainingArguments(out, max_steps=8, learning_rate=0.02, use_cpu=True, disable_tqdm=True)
        lora = LoraConfig(r=2, target_modules=["q_proj"], task_type="SEQ_CLS")
        trainer = Trainer(ModelConfig(base, add_tokens=TOKENS), args, train_dataset=rows, peft_config=lora)
        trainer.train()
        trainer.save_model()
        return torch.tensor(trainer.predict(rows).predictions)

    scores, merged = run_ranks(2, work)[0], exported(out, "merged", merge=True)
    plain = AutoModelForSequenceClassification.from_pretrained(merged)(torch.tensor([row["input_ids"] for row in rows]))
    torch.testing.assert_close(plain.logits, scores, atol=1e-4, rtol=0)
    assert scores.argmax(1).tolist() == [row["labels"] for row in rows]
    assert AutoTokenizer.from_pretrained(merged).encode("".join(TOKENS)) == NEW


@pytest.mark.slow
def test_a_script_that_freezes_the_embeddings_still_saves_their_new_rows(tmp_path):
    base, out = tiny.save_model(tmp_path / "base", **SPARE), tmp_path / "out"

    def work():
        trainer = trainer_for(ModelConfig(base, add_tokens=TOKENS), out, _load_late=True)
        trainer.model.get_input_embeddings().requires_grad_(False)
        part(trainer, "sharded").load()
        return trained(trainer)[0]

    model = plain_start(base, run_ranks(2, work)[0])
    model.get_input_embeddings().requires_grad_(False)
    plain_curve(model)
    assert_on_disk(out, model)


@pytest.mark.slow
def test_trainable_tokens_of_a_model_on_the_meta_device_start_from_its_files(tmp_path):
    base = tiny.save_model(tmp_path / "base", vocab_size=len(TOKENIZER))

    def work():
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base))
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], trainable_token_indices=NEW))
        return trained(trainer_for(model, tmp_path / "out", packed=False))[0]

    (rows,) = (weight for name, weight in run_ranks(2, work)[0].items() if "tokens_delta" in name)
    assert rows.equal(load(base).get_input_embeddings().weight[NEW])


@pytest.mark.parametrize("listed", [[], ["<|im_end|>"]])
def test_listing_a_stop_token_that_was_never_trained_lets_it_learn(tmp_path, capfd, listed):
    model = load(base := tiny.save_model(tmp_path / "base"))
    model.lm_head.weight.data[256:] = model.lm_head.weight.data[256].clone()
    model.save_pretrained(base)
    config = ModelConfig(base, add_tokens=[*TOKENS, *listed])
    run_ranks(0, lambda: trainer_for(config, tmp_path / "out", peft_config=LoraConfig(r=2)) and None)
    assert ("List <|im_end|> in model.add_tokens" in capfd.readouterr().err) == (not listed)


@pytest.mark.slow
def test_a_stream_reads_the_tokens_too(tmp_path):
    recipe = write_recipe(tmp_path, chats(8))
    same = ["training.max_steps=2", "data.shuffle=false"]
    run_ranks(2, lambda: [runs.run(recipe, tmp_path / str(on), *same, f"data.streaming={on}") for on in (False, True)])
    torch.testing.assert_close(runs.result(tmp_path / "True"), runs.result(tmp_path / "False"), atol=1e-4, rtol=0)
