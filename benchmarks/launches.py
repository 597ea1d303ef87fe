"""Kernel launches and bytes moved on one GPU, by the optimizer's step and by NF4's unpacking. Needs no GPU.

    python benchmarks/launches.py [--model configs/models/llama-70b] [--ranks 8]

Eager: the real code runs on fake tensors, and each operation that is not a view is one launch, which reads its inputs
and writes its outputs. Compiled: the same, but each call of a compiled function counts as the kernels into which
Inductor's Triton scheduler fuses it, with Inductor's own count of their bytes. No cache hit is counted.
"""

import argparse
import collections
import sys
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_fsdp2_trainer.models import nf4
from hf_fsdp2_trainer.optim import adamw, update
from hf_fsdp2_trainer.runtime.errors import UserError

SAMPLE_ROWS = 1024


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = self.bytes = 0
        self.updates = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.ops.hf_fsdp2.adamw_update.default:
            kind = tuple((each.shape[1], each.dtype) for each in tree_leaves(args[:3]))
            self.updates.append((kind, args[0].numel()))
        elif func.namespace == "aten" and not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            read = args[1:] if func is torch.ops.aten.copy_.default else args
            tensors = [each for each in tree_leaves([read, result]) if isinstance(each, torch.Tensor)]
            if any(each.ndim for each in tensors):  # the step's number is on the host
                self.launches += 1
                self.bytes += sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors)
        return result


def scheduled(call):
    """The bytes of each kernel that a GPU would run for `call`. It is stopped before any code is generated."""
    kernels = []

    def look(nodes):
        kernels.extend(node.get_read_write_buffers_sizes() for node in nodes)
        raise InterruptedError

    torch._dynamo.reset()
    with torch._inductor.config.patch(cpu_backend="triton", _post_fusion_custom_pass=look, fx_graph_cache=False):
        try:
            call()
        except UserError:
            if not kernels:
                raise
    return kernels


def fused_update_cost(kind):
    """Launches for one call, and bytes for one weight."""
    weight, grad, *states = (torch.zeros(SAMPLE_ROWS, width, dtype=dtype) for width, dtype in kind)
    places, count = torch.zeros(SAMPLE_ROWS, dtype=torch.int32), weight.numel()
    table, factors = torch.zeros(2 * weight.shape[1] + 6, dtype=torch.int32), torch.ones(len(update.Factors._fields))
    with mock.patch.object(update, "_FUSED_HOST_PIECE", count):
        kernels = scheduled(lambda: update.fused_update(weight, grad, states, places, table, factors))
    # Inductor counts the noise's table once. A weight reads three numbers from it.
    return len(kernels), (sum(kernels) - table.nbytes) / count + 3 * table.itemsize


def optimizer_step(shards, dtype, eight_bit, fused, costs):
    """Launches, bytes and graphs of a step after the first. `shards` counts weights by local shape and role."""
    graphs = set()

    def counted(weights):
        with FakeTensorMode(allow_non_fake_inputs=True):
            params = [torch.nn.Parameter(torch.empty(shape, dtype=dtype)) for shape, _ in weights]
            full_size = [param for param, (_, vocabulary) in zip(params, weights, strict=True) if vocabulary]
            options = {"eight_bit": eight_bit, "full_size": full_size, "piece": adamw.DEVICE_PIECE, "fused": fused}
            optimizer = adamw.LeanAdamW(params, **options)
            for param in params:
                param.grad = torch.empty_like(param)
            optimizer.step()
            with Counter() as counter:
                optimizer.step()
        total = torch.tensor([counter.launches, counter.bytes], dtype=torch.float64)
        for kind, count in counter.updates:
            if kind not in costs:
                costs[kind] = fused_update_cost(kind)
            calls = -(-count // update._FUSED_DEVICE_PIECE)
            total += torch.tensor([costs[kind][0] * calls, costs[kind][1] * count], dtype=torch.float64)
            graphs.add(kind)
        return total

    # One weight of each kind stands for the others. What a step does once, such as its noise, is counted once.
    vector = ((2,), False)
    alone = counted([vector])
    once = 2 * alone - counted([vector, vector])
    total = once + sum(copies * (counted([weight]) - once) for weight, copies in shards.items())
    return *total.tolist(), len(graphs)


def unpacking(shapes, fused):
    """Launches and bytes for unpacking each of these weights once."""
    launches = moved = 0
    for (rows, columns), copies in shapes.items():
        pairs = nf4.pair_table(torch.bfloat16, torch.device("cpu"))
        packed = torch.empty(rows, nf4.packed_width(columns, torch.bfloat16), dtype=torch.bfloat16)
        if fused:
            kernels = scheduled(lambda: nf4.fused_unpack(packed, columns, pairs))  # noqa: B023
            launches, moved = launches + copies * len(kernels), moved + copies * sum(kernels)
        else:
            packed, pairs = packed.to("meta"), pairs.to("meta")
            with Counter() as counter:
                nf4.unpack(packed, columns, pairs)
            launches, moved = launches + copies * counter.launches, moved + copies * counter.bytes
    return launches, moved


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=Path(__file__).parents[1] / "configs/models/llama-70b")
    parser.add_argument("--ranks", type=int, default=8)
    options = parser.parse_args()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(options.model))
    ends = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    shards = collections.Counter(
        ((-(-len(weight) // options.ranks), *weight.shape[1:]), weight in ends) for weight in model.parameters()
    )
    local = sum(torch.Size(shape).numel() * copies for (shape, _), copies in shards.items())
    print("| Work | Path | Launches | TB | Bytes a weight | Graphs |\n| --- | --- | --- | --- | --- | --- |")

    def show(work, fused, count, launches, moved, graphs):
        path = "compiled" if fused else "eager"
        print(f"| {work} | {path} | {launches:,.0f} | {moved / 1e12:.2f} | {moved / count:.1f} | {graphs or ''} |")

    costs = {}
    for work, dtype, eight_bit in [
        ("AdamW, bf16 weights, 8-bit states", torch.bfloat16, True),
        ("AdamW, bf16 weights and states", torch.bfloat16, False),
        ("AdamW, fp32 weights, 8-bit states", torch.float32, True),
    ]:
        for fused in (False, True):
            show(work, fused, local, *optimizer_step(shards, dtype, eight_bit, fused, costs))
    shapes = collections.Counter(each.shape for each in model.parameters() if each.ndim == 2 and each not in ends)
    count = sum(shape.numel() * copies for shape, copies in shapes.items())
    for fused in (False, True):
        graphs = fused * len({columns for _, columns in shapes})
        show("NF4, unpacking each layer once", fused, count, *unpacking(shapes, fused), graphs)


if __name__ == "__main__":
    main()
