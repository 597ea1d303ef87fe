"""MXFP4 and FP8 checkpoints, against what transformers makes of them."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

from hf_fsdp2_trainer.checkpoint.identity import describe_model
from hf_fsdp2_trainer.models.build import load_config
from hf_fsdp2_trainer.runtime.errors import UserError
from hf_fsdp2_trainer.runtime.region import Region
from hf_fsdp2_trainer.weights.dequantise import dequantised
from hf_fsdp2_trainer.weights.load import load_pretrained
from hf_fsdp2_trainer.weights.pretrained import fingerprint
from hf_fsdp2_trainer.weights.stored import Stored, held, open_safetensors, write_safetensors
from tests import tiny
from tests.ranks import run_ranks
from tests.tiny_vision import save_vision_model
from tests.weights import sharded, trained

FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True, scope="module")
def small_pieces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hf_fsdp2_trainer.weights.dequantise._PIECE_VALUES", 100)
        yield


def rewrite(folder, tensors, quantisation):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))
    return folder


def gpt_oss(folder):
    tiny.save_model(folder, "gpt_oss", torch.bfloat16, num_local_experts=3, num_experts_per_tok=2)
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(119, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    return rewrite(folder, tensors, {"quant_method": "mxfp4"})


def in_fp8(folder, block):
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith("proj.weight") and "vision" not in key]:
        rows, columns = tensors[key].shape
        tensors[key] = (tensors[key].float() * 400).to(FP8)
        tensors[f"{key}_scale_inv"] = (1 + torch.rand((rows // block[0], columns // block[1]) if block else ())) / 600
        if not block:
            tensors[key.replace("weight", "activation_scale")] = torch.ones(())
    scheme = "dynamic" if block else "static"
    return rewrite(folder, tensors, {"quant_method": "fp8", "weight_block_size": block, "activation_scheme": scheme})


def qwen3_moe(folder):
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return in_fp8(tiny.save_model(folder, "qwen3_moe", torch.bfloat16, **experts), [8, 16])


def one_scale(folder):
    """As Mistral publishes it, beside a vision tower."""
    return in_fp8(save_vision_model(folder, "mistral3", torch.bfloat16), None)


def stock(folder, dtype=torch.float32):
    kind = Mxfp4Config if "mxfp4" in (folder / "config.json").read_text() else FineGrainedFP8Config
    return sharded.class_of(folder).from_pretrained(folder, dtype=dtype, quantization_config=kind(dequantize=True))


def assert_plain_bf16(folder):
    config = json.loads((folder / "config.json").read_text())
    assert "quantization_config" not in config and config["dtype"] == "bfloat16"
    tensors = load_file(folder / "model.safetensors")
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
    model, report = trained.load(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    return model


def test_ranks_load_transformers_values(tmp_path):
    folders = [make(tmp_path / make.__name__) for make in (gpt_oss, qwen3_moe, one_scale)]

    def work():
        for folder in folders:
            model = sharded.empty(folder)
            load_pretrained(model, sharded.source_of(folder))
            sharded.assert_same(sharded.gathered(model), stock(folder).state_dict())

    run_ranks(2, work)


@pytest.mark.parametrize(
    ("make", "lora"),
    [(gpt_oss, True), (qwen3_moe, False)]
    + [pytest.param(*case, marks=pytest.mark.slow) for case in ((gpt_oss, False), (qwen3_moe, True))],
)
def test_a_run_resumes_and_exports_plain_bf16(tmp_path, make, lora):
    base, out = make(tmp_path / "base"), tmp_path / "out"

    def work(out, resume=None):
        options = {"peft_config": LoraConfig(r=2, target_modules=["q_proj", "v_proj"])} if lora else {}
        trainer = trained.trainer_for(str(base), out, packed=True, args={"save_steps": 2}, **options)
        trainer.train(resume_from_checkpoint=resume)
        trainer.save_model()
        return trained.losses(trainer), trained.logits(trainer.model)

    losses, logits = run_ranks(2, lambda: work(out))[0]
    expected = trained.plain_losses(stock(base))
    assert losses[: 1 if lora else 3] == pytest.approx(expected[: 1 if lora else 3], rel=1e-4)
    resumed = run_ranks(1, lambda: work(tmp_path / "resumed", str(out / "checkpoint-2")))[0][0]
    assert resumed == pytest.approx(losses, rel=1e-4)

    sources = (out, out / "checkpoint-3") if lora else (out / "checkpoint-3",)
    folders = [trained.exported(each, tmp_path / f"from-{each.name}", merge=lora) for each in sources]
    exact = trained.load(trained.exported(sources[-1], tmp_path / "exact", merge=lora, dtype="float32"))
    torch.testing.assert_close(trained.logits(exact), logits, atol=2e-5, rtol=0)
    for folder in folders if lora else [out, *folders]:
        sharded.assert_same(assert_plain_bf16(folder).state_dict(), exact.bfloat16().float().state_dict())


@pytest.mark.slow
def test_a_model_that_transformers_dequantised_or_left_on_the_meta_device(tmp_path):
    base = gpt_oss(tmp_path / "base")

    def on_meta():
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base), dtype=torch.float32)

    def work():
        for name, model in (("loaded", stock(base)), ("meta", on_meta())):
            trainer = trained.trainer_for(model, tmp_path / name, packed=True)
            trainer.train()
            trainer.save_model()
            assert trained.losses(trainer) == pytest.approx(trained.plain_losses(stock(base)), rel=1e-4)
            assert "quantization_config" not in (tmp_path / name / "config.json").read_text()
            assert not any(trained.load(tmp_path / name, output_loading_info=True)[1].values())

    run_ranks(2, work)


def test_a_model_is_known_by_its_files_as_in_format_1(tmp_path):
    for folder in (make(tmp_path / make.__name__) for make in (gpt_oss, qwen3_moe)):
        files = {key: held(tensor) for key, tensor in load_file(folder / "model.safetensors").items()}
        assert describe_model(torch.nn.Identity(), sharded.source_of(folder))["fingerprint"] == fingerprint(files)


@st.composite
def tilings(draw):
    shape = draw(st.lists(st.integers(1, 13), min_size=2, max_size=3))
    cuts = [sorted(draw(st.lists(st.integers(0, size), min_size=4, max_size=4))) for size in shape]
    runs = tuple(tuple(run for run in (range(*cut[:2]), range(*cut[2:])) if run) for cut in cuts)
    return shape, (draw(st.integers(1, 5)), draw(st.integers(1, 5))), Region(runs, (1,) * len(shape), 0, 1)


def picked(tensor, region):
    for dim, runs in enumerate(region.runs):
        tensor = tensor.index_select(dim, torch.tensor([index for run in runs for index in run], dtype=torch.long))
    return tensor


@settings(max_examples=100, derandomize=True, deadline=None)
@given(tilings(), st.booleans())
def test_any_region_of_blocks_that_may_overhang(tiling, exponents):
    (*experts, rows, columns), block, region = tiling
    codes, grid = (
        torch.randn(*experts, rows, columns).to(FP8),
        (*experts, -(-rows // block[0]), -(-columns // block[1])),
    )
    scales = torch.randint(120, 130, grid, dtype=torch.uint8) if exponents else torch.rand(grid)
    factors = 2.0 ** (scales.float() - 127) if exponents else scales
    expected = codes.float() * torch.kron(factors, torch.ones(block))[..., :rows, :columns]
    files = {"a.weight": held(codes), "a.weight_scale_inv": held(scales)}
    (weight,) = dequantised(files, {"quant_method": "fp8", "weight_block_size": block}, torch.float32, "m").values()
    assert weight.part(region).equal(picked(expected, region))


def test_scales_that_are_stored_as_powers_of_two(tmp_path):
    codes, scales = torch.randn(4, 2).to(FP8), torch.tensor([[0.25], [8.0]])
    write_safetensors(tmp_path / "a", {"a.weight": held(codes), "a.scale": held(scales.to(torch.float8_e8m0fnu))})
    quantisation = {"quant_method": "fp8", "weight_block_size": [2, 2]}
    (weight,) = dequantised(open_safetensors(tmp_path / "a")[0], quantisation, torch.float32, "m").values()
    assert weight.whole().equal(codes.float() * scales.repeat_interleave(2, 0))


def test_a_region_of_mxfp4_reads_only_its_experts(tmp_path):
    folder, key, reads = gpt_oss(tmp_path), "model.layers.1.mlp.experts.down_proj", []
    files = {name: held(tensor) for name, tensor in load_file(folder / "model.safetensors").items()}
    blocks = files[f"{key}_blocks"]
    files[f"{key}_blocks"] = Stored(blocks.shape, blocks.dtype, lambda *rows: reads.append(rows) or blocks.read(*rows))
    region = Region(((range(1, 3),), (range(5, 9), range(30, 41)), (range(3, 20),)), (1, 1, 1), 0, 1)
    ours = dequantised(files, {"quant_method": "mxfp4"}, torch.float32, "m")[key].part(region)
    assert ours.equal(picked(stock(folder, torch.bfloat16).state_dict()[key], region))
    assert set(reads) == {(1, 2), (2, 3)}


@pytest.mark.parametrize(
    ("method", "shapes", "message"),
    [
        ("fp8", {"a.weight_scale": ()}, "no a.weight_scale_inv"),
        ("fp8", {"a.weight_scale_inv": (3, 1)}, "does not tile"),
        ("mxfp4", {"b_blocks": (2, 4, 1, 16)}, "no b_scales"),
        ("mxfp4", {"b_blocks": (2, 4, 1, 16), "b_scales": (2, 4, 2)}, "no b_scales of its shape"),
    ],
)
def test_scales_that_are_missing_or_misshapen(method, shapes, message):
    files = {"a.weight": held(torch.ones(8, 8).to(FP8))} | {key: held(torch.ones(each)) for key, each in shapes.items()}
    with pytest.raises(UserError, match=message):
        dequantised(files, {"quant_method": method}, torch.float32, "m")


@pytest.mark.parametrize(
    ("quantisation", "name"),
    [
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "fp8 with FP4 experts"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, quantisation, name):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": quantisation}))
    with pytest.raises(UserError, match=rf"is quantised \({name}\).* MXFP4 and FP8"):
        load_config(sharded.source_of(tmp_path))
