"""The low-precision optimizer against `torch.optim.AdamW`, alone and on shards."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from hf_fsdp2_trainer import optim
from hf_fsdp2_trainer.optim import LeanAdamW, rounding
from hf_fsdp2_trainer.runtime.errors import UserError
from tests.ranks import run_ranks


def start(shape=(37, 300), dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(dtype)


def gradient(step, shape):
    """A steady pull under noise, with columns whose sizes span a thousand to one."""
    pull = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(2 + step))
    return ((pull + noise) * torch.logspace(-4, -1, shape[-1])).bfloat16()


def train(weight, make, steps, place=lambda tensor: tensor):
    param = nn.Parameter(place(weight.clone()))
    optimizer = make([param])
    advance(optimizer, range(steps), place)
    return param, optimizer


def advance(optimizer, steps, place=lambda tensor: tensor):
    [param] = optimizer.param_groups[0]["params"]
    for step in steps:
        param.grad = place(gradient(step, param.shape).to(param.dtype))
        optimizer.step()


@pytest.mark.parametrize("shape", [(37, 300), (5,), (3, 4, 50)])
def test_in_fp32_it_is_adamw(shape):
    settings = {"lr": 1e-2, "weight_decay": 0.1, "betas": (0.8, 0.95), "eps": 1e-4}
    ours, _ = train(start(shape), lambda params: LeanAdamW(params, piece=1000, **settings), 10)
    theirs, _ = train(start(shape), lambda params: torch.optim.AdamW(params, **settings), 10)
    torch.testing.assert_close(ours, theirs)


def test_eight_bit_states_follow_adamw_at_least_as_closely_as_torchaos():
    torchao = pytest.importorskip("torchao.optim")
    weight = start((64, 300))
    ours, optimizer = train(weight, lambda params: LeanAdamW(params, eight_bit=True), 200)
    exact, _ = train(weight, lambda params: torch.optim.AdamW(params, weight_decay=0), 200)
    with torch.compiler.set_stance("force_eager"):
        theirs, _ = train(weight, lambda params: torchao.AdamW8bit(params, weight_decay=0), 200)
    assert (ours - exact).norm() < min((theirs - exact).norm(), 0.1 * (exact - weight).norm())
    assert sum(tensor.nbytes for tensor in optimizer.state[ours].values()) < 2.1 * ours.numel()


@pytest.mark.parametrize("eight_bit", [False, True])
def test_updates_too_small_for_bf16_are_kept_on_average(eight_bit):
    weight = torch.full((64, 300), 1.5)
    exact, _ = train(weight, lambda params: torch.optim.AdamW(params, lr=1e-4, weight_decay=0), 100)
    plain, _ = train(weight.bfloat16(), lambda params: torch.optim.AdamW(params, lr=1e-4), 100)
    ours, _ = train(weight.bfloat16(), lambda params: LeanAdamW(params, lr=1e-4, eight_bit=eight_bit), 100)
    expected = exact - weight
    assert plain.equal(weight.bfloat16())
    share = ((ours - weight) * expected).sum() / expected.square().sum()
    assert share.item() == pytest.approx(1, abs=0.03)


@given(st.floats(-(2.0**100), 2.0**100, width=32).filter(lambda x: x == 0 or abs(x) > 1e-30))
def test_rounding_has_no_bias_and_picks_a_neighbour(value):
    stored = torch.empty(2**16, dtype=torch.bfloat16)
    rounding.store(stored, torch.full((2**16,), value), torch.arange(2**16, dtype=torch.int32))
    assert stored.double().mean().item() == pytest.approx(value, rel=1e-12)
    assert len(stored.unique()) <= 2


def test_a_rare_large_gradient_does_not_blow_up_its_neighbours():
    param = nn.Parameter(torch.zeros(16, 256))
    optimizer = LeanAdamW([param], lr=1.0, eight_bit=True)
    for step in range(30):
        before = param.detach().clone()
        param.grad = torch.full_like(param, 1e-7 * (step < 10))
        param.grad[:, 0] = 1e3 * (step == 3)
        optimizer.step()
        assert (param - before).abs().max() < 1.5


def lean(params):
    return LeanAdamW(params, lr=1e-3, weight_decay=0.1, eight_bit=True, piece=2000, seed=7)


def test_state_dict_resumes_bit_for_bit():
    whole, _ = train(start(dtype=torch.bfloat16), lean, 6)
    half, first = train(start(dtype=torch.bfloat16), lean, 3)
    resumed, second = train(half.detach(), lean, 0)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    advance(second, range(3, 6))
    assert resumed.equal(whole)


def test_it_adopts_full_size_state_and_gives_it_back():
    param, plain = train(start(), torch.optim.AdamW, 5)
    coded = LeanAdamW([param], eight_bit=True).adopt_state(param, copy.deepcopy(plain.state[param]))
    back = LeanAdamW([param]).adopt_state(param, coded)
    assert back["step"] == 5
    for name in ("exp_avg", "exp_avg_sq"):
        assert (back[name] - plain.state[param][name]).norm() < 0.03 * back[name].norm()


@pytest.mark.parametrize("layout", [(1, 3), (2, 2)])
def test_any_mesh_gives_the_bits_of_one_process(layout):
    shapes = [(37, 307), (2, 4096), (5,)]  # uneven shards, a padded block, and an empty shard

    def work():
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", layout)
        torch.manual_seed(dist.get_rank())

        def place(tensor):
            return distribute_tensor(tensor, mesh, [Replicate(), Shard(0)], src_data_rank=None)

        results = []
        for shape in shapes:
            param, optimizer = train(start(shape, torch.bfloat16), lean, 4, place)
            state = {name: each.full_tensor() for name, each in optimizer.state[param].items() if each.ndim}
            results.append((param.full_tensor().detach(), state))
        return results

    for results in run_ranks(layout[0] * layout[1], work):
        for shape, (weight, state) in zip(shapes, results, strict=True):
            param, optimizer = train(start(shape, torch.bfloat16), lean, 4)
            assert weight.equal(param)
            assert all(each.equal(optimizer.state[param][name]) for name, each in state.items())


@pytest.mark.parametrize(
    ("name", "extra", "stochastic", "says"),
    [
        ("adafactor", None, False, "sharded by FSDP2"),
        ("adamw_bnb_8bit", None, False, "use adamw_torch_8bit"),
        ("sgd", None, True, "round stochastically"),
        ("adamw_torch_8bit", "block_size=64", False, "optim_args"),
    ],
)
def test_what_cannot_work_is_refused(name, extra, stochastic, says):
    with pytest.raises(UserError, match=says):
        optim.check(SimpleNamespace(optim=name, optim_args=extra), stochastic=stochastic)
