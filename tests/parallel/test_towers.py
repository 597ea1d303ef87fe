"""The tower hooks alone: the stock processor's batches, on a model that is sharded by hand."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

from hf_fsdp2_trainer.models.parts import parts_of
from hf_fsdp2_trainer.parallel.towers import keep_towers_in_step
from hf_fsdp2_trainer.runtime.errors import UserError
from tests.ranks import run_ranks
from tests.tiny_vision import FAMILIES, config_and_processor, mixed_rows
from tests.vision_reference import assert_same_gradients, labelled, loss_and_gradients, stock_inputs


def build(family, learns="all"):
    config, processor = config_and_processor(family)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    if learns.startswith("lora:"):
        model = get_peft_model(model, LoraConfig(target_modules=learns[5:], init_lora_weights=False))
    elif learns != "all":
        for name, part in parts_of(model).items():
            model.get_parameter(name).requires_grad_(part == learns)
    return model, processor


def shard(model):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    for unit in [*(block for stack in stacks for block in stack), model.get_input_embeddings(), model]:
        fully_shard(unit, mesh=mesh)
    keep_towers_in_step(model)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_any_mix_on_any_rank_gives_the_stock_gradients(family, tmp_path):
    rows = mixed_rows(tmp_path, video=family != "smolvlm")
    passes = [("image", "text"), ("text", "text"), ("video", "images"), ("text", "both")]
    passes = [names for names in passes if set(names) <= rows.keys()]
    cases = ["all", "language", "projector", r"lora:.*(qkv|q_proj)"]
    if family == "qwen3_vl":
        cases.append(r"lora:.*deepstack.*fc1")

    def work():
        for learns in cases:
            plain, processor = build(family, learns)
            model = shard(copy.deepcopy(plain))
            examples = {name: labelled(processor, row) for name, row in rows.items()}
            every = [examples[name] for names in passes for name in names]
            count = sum((inputs["labels"] != -100).sum() for inputs in every)
            for names in passes:
                inputs = examples[names[dist.get_rank()]]
                loss = model(**inputs, use_cache=False).loss
                if loss.requires_grad:
                    (loss * 2 * (inputs["labels"] != -100).sum() / count).backward()
            model.reshard()  # a forward pass with no backward pass leaves the root gathered
            weights = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
            ours = {name: weight.grad.full_tensor() for name, weight in weights}
            assert_same_gradients(ours, loss_and_gradients(plain, every)[1])

    run_ranks(2, work)


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
def test_stock_generate_with_pixels_on_one_rank(family, tmp_path):
    rows = mixed_rows(tmp_path, video=family != "smolvlm")

    def work():
        plain, processor = build(family)
        model = shard(copy.deepcopy(plain))
        register_fsdp_forward_method(model, "generate")
        for names in [("image", "text"), ("image", list(rows)[-1])]:
            inputs = stock_inputs(processor, rows[names[dist.get_rank()]], prompt_only=True)
            options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
            assert model.generate(**inputs, **options).equal(plain.generate(**inputs, **options))

    run_ranks(2, work)


def test_the_tower_runs_once_or_not_at_all_and_when_frozen_keeps_nothing(tmp_path):
    model, processor = build("qwen2_vl", "language")
    model.enable_input_require_grads()
    keep_towers_in_step(model)
    calls = []
    model.model.visual.blocks[0].register_forward_hook(
        lambda block, args, kwargs, output: calls.append((output.requires_grad, set(kwargs))),
        with_kwargs=True,
    )
    rows = mixed_rows(tmp_path)
    model(**labelled(processor, rows["text"]))
    assert not calls
    inputs = labelled(processor, rows["both"])
    ends = torch.tensor([0, inputs["input_ids"].shape[1]], dtype=torch.int32)
    model(**inputs, cu_seq_lens_q=ends, cu_seq_lens_k=ends, max_length_q=99, max_length_k=99)
    ((kept, keys),) = calls
    assert not kept
    assert not any(key.startswith(("cu_seq_lens", "max_length")) for key in keys)


def test_an_unknown_family_stops_where_it_would_hang():
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=small | {"vocab_size": 8},
        vision_config=small | {"image_size": 8, "patch_size": 8},
        image_token_index=7,
    )

    def work():
        model = shard(transformers.AutoModelForImageTextToText.from_config(config))
        image = {"input_ids": torch.tensor([[7, 1]]), "pixel_values": torch.ones(1, 3, 8, 8)}
        with torch.no_grad():
            assert model(**image).logits.isfinite().all()
            with pytest.raises(UserError, match="would hang"):
                model(**(image if dist.get_rank() else {"input_ids": torch.tensor([[1, 1]])}))

    run_ranks(2, work)
