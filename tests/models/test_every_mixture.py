"""Every architecture of the installed transformers that has experts, against the stock model."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name

from hf_fsdp2_trainer import ShardingConfig, shard_model
from hf_fsdp2_trainer.models.experts import expert_layers, experts_per_token
from tests import architectures, reference, sweep
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow

# Doge has a formula of its own. Qwen4's language models are tested by their own types.
REFUSED = {"doge": "output_router_logits", "qwen4_exp": "is a vision model", "qwen4_moe": "is a vision model"}


def whose_source_has(text):
    models = Path(transformers.__file__).parent / "models"
    sources = {name: (models / model_type_to_module_name(name)).glob("modeling_*.py") for name in architectures.ALL}
    names = [name for name, files in sources.items() if any(text in file.read_text() for file in files)]
    return [name for name in names if name not in architectures.NOT_FOR_TEXT]


@pytest.mark.parametrize("name", whose_source_has("@use_experts_implementation"))
def test_the_experts_that_a_token_uses_are_known(name):
    model, seen = architectures.tiny_model(name), {}
    for path, layer in expert_layers(model).items():
        layer.module.register_forward_pre_hook(lambda _, args, path=path: seen.update({path: args[1].shape[1]}))
    with torch.no_grad():
        model(input_ids=torch.arange(8)[None], use_cache=False)
    assert seen, "its tiny model runs no experts"
    assert {path: experts_per_token(model, path) for path in seen} == seen


@pytest.mark.parametrize("name", whose_source_has("def load_balancing_loss_func"))
def test_the_balancing_loss_is_the_stock_one_on_each_example(tmp_path, name):
    config = transformers.AutoConfig.from_pretrained(architectures.save(tmp_path, name))
    config.get_text_config().update({"output_router_logits": True, "router_aux_loss_coef": 0.5})
    config.save_pretrained(tmp_path)

    def work():
        stock = architectures.stock_class(config).from_pretrained(tmp_path, attn_implementation="eager").train()
        loss = reference.mean_loss(stock, sweep.EXAMPLES, backward=True)
        for ids in (torch.tensor([ids]) for ids, _ in sweep.EXAMPLES):
            without, whole = (
                stock(input_ids=ids, labels=ids, use_cache=False, output_router_logits=each).loss
                for each in (False, True)
            )
            assert whole > without
            ((whole - without) / len(sweep.EXAMPLES)).backward()
        gradients = {key: weight.grad for key, weight in stock.named_parameters() if weight.grad is not None}
        return sweep.compare(tmp_path, (loss, gradients))

    if name in REFUSED:
        (outcome,) = run_ranks(1, lambda: sweep.compare(tmp_path, None))
        assert outcome.status == "refused" and REFUSED[name] in outcome.detail, outcome
    else:
        (outcome,) = run_ranks(1, work)
        assert outcome.status in ("packed", "unpacked"), outcome


@pytest.mark.parametrize("name", [*whose_source_has("@use_experts_implementation"), "llama4_text"])
def test_divided_experts_give_the_stock_gradients(name):
    stock, batches = architectures.tiny_model(name), [torch.arange(3, 11)[None], torch.arange(20, 25)[None]]

    def work():
        sharding = ShardingConfig(expert_parallel=2, activation_checkpointing="none")
        model = shard_model(copy.deepcopy(stock), sharding)
        model(input_ids=batches[dist.get_rank()], use_cache=False).logits.square().mean().backward()
        for ids in batches:
            (stock(input_ids=ids, use_cache=False).logits.square().mean() / 2).backward()
        wanted = {key: weight.grad for key, weight in stock.named_parameters() if weight.grad is not None}
        found = {key: model.get_parameter(key).grad for key in wanted if wanted[key].ndim}
        error = torch.nn.utils.get_total_norm([grad.full_tensor() - wanted[key] for key, grad in found.items()])
        assert error <= 1e-5 * torch.nn.utils.get_total_norm(wanted.values())

    run_ranks(2, work)
