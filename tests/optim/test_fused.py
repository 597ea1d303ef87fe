"""The compiled update and unpacking: the eager numbers, few graphs, and the choice between the two."""

import shutil
import sysconfig
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from transformers import TrainingArguments

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ShardingConfig
from hf_fsdp2_trainer.models import nf4
from hf_fsdp2_trainer.optim import LeanAdamW, adamw, update
from hf_fsdp2_trainer.runtime import compiler, fusion
from hf_fsdp2_trainer.runtime.errors import UserError
from tests import tiny
from tests.checkpoint.released_runs import trainer_of
from tests.checkpoint.runs import metrics
from tests.checkpoint.test_released import FIXTURE, here  # noqa: F401
from tests.optim.test_adamw import gradient, start, train
from tests.ranks import run_ranks

CPU = torch.device("cpu")
DEVICES = [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
needs_compiler = pytest.mark.skipif(bool(compiler.why_no_compiler(CPU)), reason="needs a C++ compiler")


def lean(fused, **options):
    settings = {"lr": 1e-3, "weight_decay": 0.1, "eight_bit": True, "piece": 5000, "seed": 7} | options
    return lambda params: LeanAdamW(params, fused=fused, **settings)


def everything(param, optimizer):
    tensors = {"weight": param.detach()} | {name: each for name, each in optimizer.state[param].items() if each.ndim}
    return {name: each.full_tensor() if hasattr(each, "full_tensor") else each for name, each in tensors.items()}


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_the_fused_path_gives_each_element_its_draws_on_any_placement(monkeypatch):
    """Uncompiled, so that every bit must be that of the eager path."""
    monkeypatch.setattr(update, "_compiled", update.update_from_table)
    monkeypatch.setattr(adamw, "_on_device", lambda factors, device: torch.tensor(factors, dtype=torch.float64))
    monkeypatch.setattr(update, "_FUSED_HOST_PIECE", 3000)
    by_rows = [Replicate(), Shard(0)]
    cases = [(shape, by_rows) for shape in [(37, 307), (9, 769), (37, 300), (1, 4096), (5,), (9, 7)]]
    cases += [((8, 1024), [Shard(0), Shard(1)]), ((8, 1024), [_StridedShard(0, split_factor=2), Shard(0)])]
    cases += [((3, 5, 512), [Shard(1), Shard(2)]), ((5, 11), [Shard(1), Shard(0)])]
    cases += [((7, 768), [Shard(0), Shard(1)]), ((65, 64), [Shard(1), Shard(1)])]  # cut inside a block

    def work():
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (2, 2))
        for shape, placements in cases:

            def place(tensor, placements=placements):
                return distribute_tensor(tensor, mesh, placements, src_data_rank=None)

            ours = everything(*train(start(shape, torch.bfloat16), lean(True), 3, place))
            eager = everything(*train(start(shape, torch.bfloat16), lean(False), 3))
            torch.testing.assert_close(ours, eager, rtol=0, atol=0)

    run_ranks(4, work)


def assert_follows_eager(shape, dtype, device, **options):
    def run(fused):
        return everything(*train(start(shape, dtype), lean(fused, **options), 4, lambda tensor: tensor.to(device)))

    ours, eager = run(True), run(False)
    for name, wanted in eager.items():
        # A last bit of fp32 may differ, and now and then it tips a rounding.
        assert (~torch.isclose(ours[name].float(), wanted.float(), rtol=1e-4, atol=0)).float().mean() < 0.01, name
    moved = eager["weight"].float() - start(shape).to(device)
    assert (ours["weight"].float() - eager["weight"].float()).norm() < 0.05 * moved.norm()


@pytest.fixture(params=["traced", pytest.param("built", marks=[pytest.mark.slow, needs_compiler])])
def backend(request, monkeypatch):
    """Building the first kernel takes half a minute, so the quick tests run Inductor's input graph as it is."""
    if request.param == "traced":
        compile_with = torch.compile
        monkeypatch.setattr(torch, "compile", lambda f, options, **rest: compile_with(f, backend="aot_eager", **rest))


def test_one_graph_serves_all_shapes_and_rates_with_the_eager_numbers(backend):
    def work():
        for shape, rate in [((37, 512), 1e-3), ((64, 256), 3e-3), ((3, 7, 768), 1e-2)]:
            assert_follows_eager(shape, torch.bfloat16, "cpu", lr=rate)
        return graphs()

    assert run_ranks(0, work) == [1]


@needs_compiler
@pytest.mark.parametrize("device", DEVICES)
def test_every_kind_of_state_compiles(device):
    def work():
        for shape in [(37, 512), (300,), (500,)]:
            assert_follows_eager(shape, torch.bfloat16, device)
        for shape in [(37, 512), (50, 256)]:
            assert_follows_eager(shape, torch.bfloat16, device, eight_bit=False)
        assert_follows_eager((37, 512), torch.float32, device)
        return graphs()

    assert run_ranks(0, work, gpu=device == "cuda") == [4]


@needs_compiler
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_shorter_last_block_is_updated_too(device):
    """No block's width divides that of SigLIP's MLP. Only a built kernel shows a loop that ends early."""
    run_ranks(0, lambda: assert_follows_eager((5, 4304), torch.bfloat16, device), gpu=device == "cuda")


@needs_compiler
@pytest.mark.slow
def test_compiled_shards_have_the_bits_of_one_process():
    def work():
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (3,))

        def place(tensor):
            return distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)

        for shape in [(37, 512), (100,)]:
            runs = [everything(*train(start(shape, torch.bfloat16), lean(True), 6, *how)) for how in ([place], [])]
            torch.testing.assert_close(*runs, rtol=0, atol=0)

    run_ranks(3, work)


@pytest.mark.gpu
def test_on_a_gpu_a_weight_takes_few_launches_and_no_wait():
    def work():
        params = [nn.Parameter(start((256, 1024), torch.bfloat16).cuda()) for _ in range(20)]
        for param in params:
            param.grad = gradient(0, param.shape).cuda()
        optimizer = LeanAdamW(params, eight_bit=True)
        optimizer.step()
        assert optimizer.why_eager is None
        with torch.profiler.profile() as profile:
            torch.cuda.set_sync_debug_mode("error")
            optimizer.step()
            torch.cuda.set_sync_debug_mode("default")
        return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())

    assert 20 <= run_ranks(0, work, gpu=True)[0] <= 4 * 20


def graphs_for_unpacking(device):
    pairs = nf4.pair_table(torch.bfloat16, torch.device(device))
    for rows in (7, 40):
        packed = nf4.pack(start((rows, 500)).to(device), torch.bfloat16)
        assert nf4.fused_unpack(packed, 500, pairs).equal(nf4.unpack(packed, 500, pairs))
    return graphs()


def test_fused_unpacking_has_the_eager_bits(backend):
    assert run_ranks(0, lambda: graphs_for_unpacking("cpu")) == [1]


@pytest.mark.gpu
def test_fused_unpacking_has_the_eager_bits_on_a_gpu():
    assert run_ranks(0, lambda: graphs_for_unpacking("cuda"), gpu=True) == [1]


@pytest.mark.parametrize("name", ["8bit", "nf4"])
def test_released_checkpoints_resume_compiled(here, name, backend, monkeypatch, capfd):  # noqa: F811
    monkeypatch.setattr(fusion, "why_eager", lambda *args, **kwargs: None)
    run_ranks(1, lambda: trainer_of(name, name).train(resume_from_checkpoint=True).global_step)
    assert " compiled" in "".join(capfd.readouterr())
    for ours, theirs in zip(metrics(Path(name)), tiny.read_jsonl(FIXTURE / f"{name}.jsonl"), strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4)


@needs_compiler
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sharding", [{"activation_checkpointing": "selective"}, {"compile": True}], ids=str)
def test_qlora_has_the_eager_curve_beside_other_options(tmp_path, device, sharding):
    folder = tiny.save_model(tmp_path / "model", hidden_size=64, intermediate_size=64, head_dim=16)

    def losses(problem):
        fusion.why_eager = lambda *args, **kwargs: problem
        quick = {"torch_compile_backend": "aot_eager"} if device == "cpu" and "compile" in sharding else {}
        args = TrainingArguments(
            str(tmp_path / str(problem)), max_steps=3, logging_steps=1, save_strategy="no", **quick
        )
        trainer = FSDP2Trainer(
            str(folder),
            args,
            train_dataset=tiny.chats(12),
            data=DataConfig(batch_size=4),
            sharding=ShardingConfig(quantize="nf4", **sharding),
            peft_config=LoraConfig(r=4),
        )
        trainer.train()
        return [line[key] for line in trainer.state.log_history[:3] for key in ("loss", "grad_norm")]

    [(fused, eager)] = run_ranks(1, lambda: (losses(None), losses("off")), gpu=device == "cuda")
    assert fused == pytest.approx(eager, rel=1e-5 if device == "cpu" else 2e-2)


def test_the_summary_says_why_a_small_cpu_run_is_eager(tmp_path, capfd):
    folder = tiny.save_model(tmp_path / "model")

    def work():
        args = TrainingArguments(str(tmp_path / "out"), max_steps=1, optim="adamw_torch_8bit", save_strategy="no")
        options = {"sharding": ShardingConfig(quantize="nf4"), "peft_config": LoraConfig(r=2)}
        FSDP2Trainer(str(folder), args, train_dataset=tiny.chats(2), data=DataConfig(batch_size=2), **options).train()
        return graphs()

    assert run_ranks(1, work) == [0]
    said = " ".join("".join(capfd.readouterr()).split())
    assert "kernels NF4 unpacking eager (faster on CPU)" in said
    assert "kernels AdamW update eager (fewer than 50,000,000 weights on CPU)" in said


def test_one_rank_without_a_compiler_keeps_all_ranks_eager(monkeypatch):
    monkeypatch.setattr(fusion, "failed_trial", lambda device: None)

    def work():
        dist.init_process_group("gloo")
        monkeypatch.setattr(fusion, "why_no_compiler", lambda device: "none here" if dist.get_rank() else None)
        return fusion.why_eager(CPU, fusion.FEWEST_ON_CPU)

    assert run_ranks(2, work) == ["another rank can't compile", "none here"]


@needs_compiler
@pytest.mark.slow
def test_a_compiler_that_fails_is_found_before_the_first_step_or_named():
    def work():
        torch._inductor.config.cpp.cxx = (shutil.which("false"),)
        torch._inductor.config.fx_graph_cache = False
        with pytest.raises(UserError, match=r"(?s)could not be compiled.*TORCH_COMPILE_DISABLE=1"):
            fusion.Kernel(lambda tensor: tensor * 3, "A kernel")(torch.ones(3))
        return fusion.why_eager(CPU, fusion.FEWEST_ON_CPU)

    assert "the compiler does not work here" in run_ranks(0, work)[0]


def test_what_is_missing_is_named(monkeypatch, tmp_path):
    ask = compiler.why_no_compiler.__wrapped__
    monkeypatch.setenv("CXX", "no-such-compiler -O2")
    assert ask(CPU) == "no C++ compiler was found (no-such-compiler)"
    monkeypatch.setenv("CXX", shutil.which("true"))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: str(tmp_path))
    assert "headers" in ask(CPU)
    (tmp_path / "Python.h").touch()
    assert ask(CPU) is None
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    assert "disabled" in ask(CPU)
