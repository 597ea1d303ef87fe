"""Every field of `LoraConfig` and every way to attach an adapter: plain PEFT's result, or a refusal at the start."""

import copy
import dataclasses
import itertools

import peft
import pytest
import torch
from accelerate import init_empty_weights
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora.config import ArrowConfig, AstraConfig, BdLoraConfig, CordaConfig, EvaConfig, LoraGAConfig
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, set_seed

from hf_fsdp2_trainer import ShardingConfig
from hf_fsdp2_trainer.models import adapter_settings
from hf_fsdp2_trainer.runtime.errors import UserError
from tests import tiny
from tests.ranks import run_ranks
from tests.weights.trained import (
    TOKENIZER,
    assert_on_disk,
    exported,
    load,
    logits,
    losses,
    plain_losses,
    reloaded,
    trainer_for,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::peft.utils.warning.PeftWarning")
ENDS = ["q_proj", "embed_tokens", "lm_head"]


@dataclasses.dataclass
class Case:
    settings: dict
    quick: bool = False
    refused: str = ""
    """What the refusal names."""
    when: str = "always"
    """Or `by name`, or `packed`."""
    merges: bool = True
    random: bool = False
    """Each rank draws for itself, so the losses are not one process's."""
    checkpointing: str = "full"


def reads_weights(key, value, **options):
    return Case({key: value}, refused=key, when="by name", **options)


def unused(key, value):
    """PEFT ignores it unless `init_lora_weights` asks for it."""
    return Case({key: value})


FIELDS = {
    "sizes": Case({"r": 3, "lora_alpha": 5, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 9}}),
    "huge rank": Case({"r": 10**9}, True, "lora.r"),
    "huge rank for one": Case({"rank_pattern": {"v_proj": 10**9}}, refused="lora.rank_pattern"),
    "rslora": Case({"use_rslora": True}),
    "dropout": Case({"lora_dropout": 0.2}, random=True),
    "excluded": Case({"target_modules": "all-linear", "exclude_modules": ["k_proj"]}),
    "some layers": Case({"layers_to_transform": [1], "layers_pattern": "layers"}),
    "all biases": Case({"bias": "all"}),
    "own biases": Case({"bias": "lora_only", "lora_bias": True}),
    "bias with no place": Case({"target_modules": ["up_proj"], "lora_bias": True}, merges=False),
    "fan_in_fan_out": Case({"fan_in_fan_out": True}),
    "embedding": Case({"target_modules": ENDS[:2]}),
    "head": Case({"target_modules": ENDS[::2]}, True),
    "both ends": Case({"target_modules": ENDS}),
    "tied ends": Case({"target_modules": ENDS[:2], "ensure_weight_tying": True}, True),
    "saved head": Case({"modules_to_save": ["lm_head", "norm"]}),
    "saved embedding": Case({"modules_to_save": ["embed_tokens"]}),
    "saved and tied": Case({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "tokens": Case({"trainable_token_indices": [257, 258]}, True),
    "tokens of both ends": Case({"trainable_token_indices": {"embed_tokens": [257], "lm_head": [258]}}),
    "parameters": Case({"target_modules": [], "target_parameters": ["mlp.up_proj.weight"]}),
    "replication": reads_weights("layer_replication", [(0, 2), (1, 2)], merges=False, quick=True),
    "dora": Case({"use_dora": True}),
    "dora on the embedding": Case({"use_dora": True, "target_modules": ENDS[:2]}, refused="use_dora", when="by name"),
    "qalora": Case({"use_qalora": True, "qalora_group_size": 8}),
    "block-diagonal": Case({"use_bdlora": BdLoraConfig(["q_proj"], ["v_proj"], nblocks=2)}),
    "velora": Case({"velora_config": {"init_type": "random", "num_groups": 4}}, random=True),
    "velora by batch": Case({"velora_config": {"num_groups": 4}}, refused="velora_config"),
    "monteclora": Case({"monteclora_config": {"num_samples": 2}}, random=True, checkpointing="none"),
    "monteclora twice": Case({"monteclora_config": {"num_samples": 2}}, refused="monteclora_config"),
    "kasa": reads_weights("kasa_config", {"beta": 1e-4}),
    "alora": Case(
        {"alora_invocation_tokens": [257], "target_modules": ENDS[::2]},
        refused="alora_invocation_tokens",
        when="packed",
        merges=False,
        checkpointing="none",
    ),
    "alora twice": Case({"alora_invocation_tokens": [257]}, refused="alora_invocation_tokens"),
    "arrow": Case({"arrow_config": ArrowConfig()}, refused="arrow_config"),
    "megatron": Case({"megatron_config": {"a": 1}, "megatron_core": "other"}, refused="megatron_config"),
    "inference": Case({"inference_mode": True}, True, "inference_mode"),
    "another task": Case({"task_type": "SEQ_CLS"}, refused="task_type"),
    "notes": Case(
        {
            **{"peft_type": "LORA", "auto_mapping": None, "peft_version": peft.__version__, "revision": None},
            **{"base_model_name_or_path": "other", "runtime_config": peft.LoraRuntimeConfig()},
        }
    ),
    **{f"start {name}": Case({"init_lora_weights": name}) for name in (False, "gaussian", "orthogonal", "nora")},
    **{
        f"start {name}": reads_weights("init_lora_weights", name, quick=name == "pissa")
        for name in ("pissa", "pissa_niter_2", "olora", "mica", "eva")
    },
    "loftq_config": unused("loftq_config", {"loftq_bits": 4}),
    "eva_config": unused("eva_config", EvaConfig()),
    "corda_config": unused("corda_config", CordaConfig()),
    "astra_config": unused("astra_config", AstraConfig()),
    "lora_ga_config": unused("lora_ga_config", LoraGAConfig()),
}


def config_of(**settings):
    usual = {"r": 4, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
    return LoraConfig(**usual | copy.deepcopy(settings))


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """By whether the embeddings are tied."""
    root = tmp_path_factory.mktemp("bases")
    return [tiny.save_model(root / str(tied), tie_word_embeddings=tied, attention_bias=True) for tied in (False, True)]


def attempt(make, out, **options):
    """The losses and the trained logits, or the refusal."""
    try:
        trainer = trainer_for(make(), out, **options)
        trainer.train()
    except UserError as error:
        assert not list(out.glob("checkpoint-*"))
        return str(error)
    trainer.save_model()
    return losses(trainer), logits(trainer.model)


def assert_as_plain(result, plain, out, base, *, merges=True):
    curve, trained = result
    assert curve == pytest.approx(plain_losses(plain), rel=1e-5)
    torch.testing.assert_close(trained, logits(plain), atol=2e-4, rtol=0)
    plain.save_pretrained(out / "plain", selected_adapters=[plain.active_adapter], save_embedding_layers=False)
    ours, theirs = load_file(out / "adapter_model.safetensors"), load_file(next(out.glob("plain/**/*.safetensors")))
    torch.testing.assert_close({key: ours[key] for key in theirs}, theirs, atol=2e-4, rtol=0)
    assert ours.keys() == theirs.keys() or "niter" in str(plain.active_peft_config.init_lora_weights)
    assert_on_disk(trained, out, base, merges=merges)


def check_field(case, variants, bases, folder):
    def work():
        results = []
        for number, (tied, packed, by_name) in enumerate(variants):
            options = {"peft_config": config_of(**case.settings), "packed": packed}
            options["sharding"] = ShardingConfig(precision="fp32", activation_checkpointing=case.checkpointing)
            model = str(bases[tied]) if by_name else load(bases[tied])
            results.append(attempt(lambda model=model: model, folder / str(number), **options))
        return results

    for number, ((tied, packed, by_name), result) in enumerate(zip(variants, run_ranks(2, work)[0], strict=True)):
        print(f"{tied=} {packed=} {by_name=}")
        out, base = folder / str(number), bases[tied]
        if case.refused and {"always": True, "by name": by_name, "packed": packed}[case.when]:
            assert case.refused in result
            continue
        assert not isinstance(result, str), result
        if case.random:
            assert_on_disk(result[1], out, base)
            continue
        model = load(base)
        set_seed(42)
        assert_as_plain(result, get_peft_model(model, config_of(**case.settings)), out, base, merges=case.merges)
        if not case.merges:
            with pytest.raises(UserError, match="--merge"):
                exported(out, folder / "merged", merge=True)


@pytest.mark.parametrize("name", [name for name, case in FIELDS.items() if case.quick])
def test_fields_on_a_tied_model(name, bases, tmp_path):
    check_field(FIELDS[name], [(True, True, False), (True, False, True)], bases, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", FIELDS)
def test_every_field(name, bases, tmp_path):
    # Each two of tied, packed and by name meet in all four ways.
    variants = [(tied, packed, tied != packed) for tied, packed in itertools.product((False, True), repeat=2)]
    check_field(FIELDS[name], variants, bases, tmp_path)


def test_the_table_has_every_field_that_is_let_through():
    in_table = {key for case in FIELDS.values() for key in case.settings}
    assert in_table >= adapter_settings.TESTED
    assert in_table <= {field.name for field in dataclasses.fields(LoraConfig)}


def test_a_field_of_a_later_peft_is_refused_when_it_is_set():
    later = dataclasses.make_dataclass("Later", [("use_magic", bool, False)], bases=(LoraConfig,))
    adapter_settings.check_fields(later())
    with pytest.raises(UserError, match=r"lora\.use_magic has not been tested"):
        adapter_settings.check_fields(later(use_magic=True))


def seeded(attach):
    def make(base, start):
        model = load(base)
        set_seed(42)
        return attach(model) or model

    return make


def on_meta(base, start):
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base))
    return get_peft_model(model, config_of())


def beside_another(model):
    model = get_peft_model(model, config_of(), adapter_name="trained")
    model.add_adapter("default", config_of(init_lora_weights=False))
    return model


def two_active(model):
    model = beside_another(model)
    model.base_model.set_adapter(["trained", "default"])
    return model


def by_transformers(base, start):
    model = load(start)
    for name, weight in model.named_parameters():
        weight.requires_grad_("lora_" in name)
    return model


WAYS = {
    "add_adapter": seeded(lambda model: model.add_adapter(config_of())),
    "a name of its own": seeded(lambda model: get_peft_model(model, config_of(), adapter_name="mine")),
    "beside another": seeded(beside_another),
    "two active": seeded(two_active),
    "get_peft_model": seeded(lambda model: get_peft_model(model, config_of())),
    "inject_adapter_in_model": seeded(lambda model: peft.inject_adapter_in_model(config_of(), model)),
    "mixed": seeded(lambda model: get_peft_model(model, config_of(), mixed=True)),
    "PeftModel.from_pretrained": lambda base, start: PeftModel.from_pretrained(load(base), start, is_trainable=True),
    "not trainable": lambda base, start: PeftModel.from_pretrained(load(base), start),
    "from_pretrained of the adapter": by_transformers,
    "the adapter's folder": lambda base, start: str(start),
    "on the meta device": on_meta,
}
REFUSED = {"two active": "Several adapters", "mixed": "Several adapters", "not trainable": "is_trainable"}


@pytest.mark.parametrize(
    "way", [way if number < 4 else pytest.param(way, marks=pytest.mark.slow) for number, way in enumerate(WAYS)]
)
def test_every_way_to_attach_one(way, bases, tmp_path):
    variants = [(True, False), (False, True)]
    for tied, base in enumerate(bases):
        model = load(base)
        set_seed(42)
        get_peft_model(model, config_of()).save_pretrained(tmp_path / f"start-{tied}")
        TOKENIZER.save_pretrained(tmp_path / f"start-{tied}")

    def work():
        return [
            attempt(
                lambda tied=tied: WAYS[way](bases[tied], tmp_path / f"start-{tied:d}"),
                tmp_path / str(number),
                packed=packed,
                sharding=ShardingConfig(precision="fp32"),
            )
            for number, (tied, packed) in enumerate(variants)
        ]

    for number, ((tied, _), result) in enumerate(zip(variants, run_ranks(2, work)[0], strict=True)):
        out, base = tmp_path / str(number), bases[tied]
        if way in REFUSED:
            assert REFUSED[way] in result
        elif way == "on the meta device":  # its first values are other draws
            assert_on_disk(result[1], out, base)
        else:
            assert not isinstance(result, str), result
            assert_as_plain(result, WAYS["get_peft_model"](base, None), out, base)
        if way == "beside another":
            other = WAYS[way](base, None)
            other.set_adapter("default")
            assert logits(reloaded(out / "default", base)).equal(logits(other))
            assert logits(reloaded(out / "trained", base)).equal(logits(reloaded(out, base)))
