"""`sharding.context_parallel` against the unsharded model, which sees one whole example at a time."""

import random

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ShardingConfig, shard_model
from hf_fsdp2_trainer.parallel.context import ContextGroup
from hf_fsdp2_trainer.runtime import devices
from tests import reference, tiny, tiny_vision, vision_reference
from tests.ranks import run_ranks
from tests.trainer.test_vision import Gradients, arguments, losses

DRAWS = [pytest.param(range(2), id="few"), pytest.param(range(2, 12), id="many", marks=pytest.mark.slow)]
MODES = ("none", "selective", "full")


def train(folder, out, steps, tokens=None, **sharding):
    """Each step's loss and gradients, from the same weights."""
    seen = Gradients()
    trainer = FSDP2Trainer(
        str(folder),
        arguments(out),
        train_dataset=[row for step in steps for row in step],
        data=DataConfig(batch_size=len(steps[0]), shuffle=False, max_length=512, micro_batch_tokens=tokens),
        sharding=ShardingConfig(**sharding),
        callbacks=[seen],
    )
    trainer.train()
    return list(zip(losses(trainer), seen.steps, strict=True))


def assert_within_1e5(ours, theirs, case):
    for (loss, grads), (wanted_loss, wanted) in zip(ours, theirs, strict=True):
        assert loss == pytest.approx(wanted_loss, rel=1e-5), case
        assert grads.keys() == wanted.keys(), case
        # For gradients that are zero but for rounding: a key's bias, or the query of a token that sees only itself.
        floor = 1e-7 * torch.nn.utils.get_total_norm(wanted.values())
        for name, grad in wanted.items():
            assert (grads[name] - grad).norm() <= 1e-5 * grad.norm() + floor, (case, name)


def text_reference(folder, steps):
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    for step in steps:
        model.zero_grad()
        loss = reference.mean_loss(model, [(row["input_ids"], row["labels"]) for row in step], backward=True)
        yield loss, {name: weight.grad.clone() for name, weight in model.named_parameters()}


def vision_references(folder, steps):
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    for step in steps:
        yield vision_reference.loss_and_gradients(model, [vision_reference.labelled(processor, row) for row in step])


def tokens(ids, learned):
    """Only the last few are labels, so the first ranks of a group may have none."""
    return {"input_ids": ids, "labels": [-100] * (len(ids) - learned) + ids[-learned:]}


def draw_heads(draw):
    keys = draw.choice([1, 1, 2, 3, 4])
    return {"num_key_value_heads": keys, "num_attention_heads": keys * draw.choice([1, 2, 3, 5])}


def draw_sharding(draw, ranks):
    return {
        "context_parallel": draw.choice([ranks, 2]) if ranks == 4 else ranks,
        "activation_checkpointing": draw.choice(MODES),
        "activation_offload": draw.random() < 0.3,
        "mlp_chunk_tokens": draw.choice([None, 7]),
    }


@pytest.mark.parametrize("seeds", DRAWS)
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_text_of_any_lengths_and_heads(tmp_path, ranks, seeds):
    cases = []
    for seed in seeds:
        draw = random.Random(100 * ranks + seed)
        shape = draw_heads(draw) | {"sliding_window": draw.choice([None, 3, 11])}
        start = draw.choices(range(256), k=9)  # those that begin with it share a prefix
        rows = [start * draw.randint(0, 1) + draw.choices(range(256), k=draw.randint(2, 30)) for _ in range(4)]
        steps = [
            [tokens(ids, draw.randint(1, len(ids) - 1)) for ids in rows],
            [tokens([5, 6, number], 1) for number in range(4)],  # with their prefix, under two tokens for each rank
            [tokens(draw.choices(range(256), k=2), 1)],  # shorter than a group of 3 or 4, and one label in all
        ]
        sharding = draw_sharding(draw, ranks)
        sharding["tokens"] = draw.choice([None, -(-39 // sharding["context_parallel"])])
        cases.append((tiny.save_model(tmp_path / str(seed), "mistral", **shape), steps, sharding, shape))

    def work():
        results = [train(folder, folder / "out", steps, **sharding) for folder, steps, sharding, _ in cases]
        return results if dist.get_rank() == ranks - 1 else None

    for ours, (folder, steps, *case) in zip(run_ranks(ranks, work)[-1], cases, strict=True):
        assert_within_1e5(ours, text_reference(folder, steps), case)


def draw_media_row(draw, folder):
    parts = []
    for _ in range(draw.randint(1, 3)):
        path, kind = folder / str(draw.getrandbits(40)), draw.choice(["image", "video"])
        if kind == "image":
            tiny_vision.picture(draw.randint(56, 150), draw.randint(56, 150)).save(path := path.with_suffix(".png"))
        else:
            tiny_vision.write_video(path := path.with_suffix(".mp4"), frames=draw.randint(8, 28))
        parts += [(kind, str(path)), "and " * draw.randint(1, 4)]
    return tiny_vision.row(*parts)


@pytest.mark.parametrize(
    "seeds", [pytest.param(range(1), id="few"), pytest.param(range(1, 5), id="many", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_qwen2_vl_with_any_images_videos_and_heads(tmp_path, ranks, seeds):
    cases, text = [], tiny_vision.row("?", answer="a")
    for seed in seeds:
        draw = random.Random(100 * ranks + seed)
        shape = draw_heads(draw)
        shape["hidden_size"] = 16 * shape["num_attention_heads"]
        steps = [[draw_media_row(draw, tmp_path) for _ in range(2)], [text, draw_media_row(draw, tmp_path)], [text]]
        folder = tiny_vision.save_vision_model(tmp_path / str(seed), text=shape)
        cases.append((folder, steps, draw_sharding(draw, ranks), shape))

    def work():
        results = [train(folder, folder / "out", steps, **sharding) for folder, steps, sharding, _ in cases]
        for ours, (folder, steps, *case) in zip(results, cases, strict=True) if dist.get_rank() == 0 else ():
            assert_within_1e5(ours, vision_references(folder, steps), case)

    run_ranks(ranks, work)


def test_the_other_vision_families(tmp_path):
    rows = tiny_vision.mixed_rows(tmp_path)
    folders = {name: tiny_vision.save_vision_model(tmp_path / name, name) for name in tiny_vision.FAMILIES[1:]}

    def work():
        for family, folder in folders.items():
            steps = [[row for name, row in rows.items() if family != "smolvlm" or name not in ("video", "both")]]
            ours = train(folder, folder / "out", steps, context_parallel=2)
            if dist.get_rank() == 0:
                assert_within_1e5(ours, vision_references(folder, steps), family)

    run_ranks(2, work)


def test_a_video_passes_through_the_tower_once_in_equal_shares(tmp_path):
    folder = tiny_vision.save_vision_model(tmp_path / "model")
    clip = tiny_vision.write_video(tmp_path / "clip.mp4", frames=24, fps=2, size=(56, 56))

    def work():
        rows, seen = [tiny_vision.row(("video", str(clip)), "What moves? " * 30)], []
        sharding = ShardingConfig(context_parallel=3)
        trainer = FSDP2Trainer(
            str(folder), arguments(tmp_path), train_dataset=rows, data=DataConfig(), sharding=sharding
        )
        trainer.model.model.visual.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
        trainer.train()
        return seen

    # Twelve pairs of frames, of 16 patches each. All their tokens lie in the first rank's piece.
    assert run_ranks(3, work) == [[4 * 16]] * 3


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {}),
        ("gemma3_text", {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}),
        ("mixtral", {"num_local_experts": 4}),
        ("phi3", {}),
        ("gpt2", {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
    ],
)
@pytest.mark.slow
def test_text_families(tmp_path, family, changes):
    folder, steps = tiny.save_model(tmp_path, family, **changes), [[tokens(list(range(n, 3 * n)), n) for n in (9, 4)]]
    ours = run_ranks(3, lambda: train(folder, folder / "out", steps, context_parallel=3))[0]
    assert_within_1e5(ours, text_reference(folder, steps), family)


def test_a_sum_over_the_group_has_the_gradient_of_one_loss():
    def work():
        devices.start()
        context, own = ContextGroup.of(2), torch.tensor([1.0 + dist.get_rank()], requires_grad=True)
        (context.sum(own).square() / context.size).backward()
        dist.barrier()  # rank 0 holds the store, through which the other group may still be connecting
        return own.grad.item()

    assert run_ranks(4, work) == [2 * 3, 2 * 3, 2 * 7, 2 * 7]


def test_what_cannot_be_split_is_refused_at_the_start(tmp_path):
    llama, mamba = tiny.save_model(tmp_path / "llama"), tiny.save_model(tmp_path / "mamba", "mamba", state_size=4)

    def build(model, size, **options):
        sharding = ShardingConfig(context_parallel=size)
        return FSDP2Trainer(str(model), arguments(tmp_path), train_dataset=tiny.chats(2), sharding=sharding, **options)

    def work():
        for says, attempt in {
            "3 does not divide the number of ranks, 2.\n.* Set it to 1 or 2,": lambda: build(
                llama, 3, data=DataConfig()
            ),
            "recurrent or convolutional": lambda: build(mamba, 2, data=DataConfig()),
            "your own dataset and collator": lambda: build(llama, 2, data_collator=list),
            "Leave it out for shard_model": lambda: shard_model(llama, ShardingConfig(context_parallel=2)),
            "allows 20 in a forward pass": lambda: build(llama, 2, data=DataConfig(micro_batch_tokens=10)),
        }.items():
            with pytest.raises(ValueError, match=says):
                attempt()

    run_ranks(2, work)


def test_dropout_differs_between_the_ranks_of_a_group(tmp_path):
    folder = tiny.save_model(tmp_path / "model")

    def work():
        trainer = FSDP2Trainer(
            str(folder),
            arguments(tmp_path),
            train_dataset=[tokens(list(range(40)), 9)],
            data=DataConfig(),
            sharding=ShardingConfig(context_parallel=2),
            peft_config=LoraConfig(lora_dropout=0.5),
        )
        masks, dropout = [], next(each for each in trainer.model.modules() if isinstance(each, torch.nn.Dropout))
        dropout.register_forward_hook(lambda _, __, output: masks.append((output == 0).tolist()))
        trainer.train()
        return masks[0]

    first, second = run_ranks(2, work)
    assert len(first[0]) == len(second[0]) == 20
    assert first != second
