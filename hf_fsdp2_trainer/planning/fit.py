"""The search for the fastest settings that fit.

Settings come in two kinds. Where weights, gradients and states live is tried from the cheapest way down,
and the first way that can fit is taken. What is done with activations is then chosen by estimated speed.
That is done under plain FSDP, and again in a layout that splits the weights, if one shows promise.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, pairwise, takewhile
from typing import Any

from ..optim.choice import ADAMW, EIGHT_BIT
from ..parallel.context import divisors
from ..parallel.tensor_plan import shared_heads
from ..runtime.errors import UserError
from .job import Overrides
from .planner import FRAGMENTATION, PROCESS_BYTES, Plan
from .speed import Batch
from .timeline import ACTIVATIONS, GATHERED, GRADIENTS, OPTIMIZER, WEIGHTS, peak

_CHECKPOINTING, _OFFLOAD = "sharding.activation_checkpointing", "sharding.activation_offload"
_TOKENS, _RESHARD = "data.micro_batch_tokens", "sharding.reshard_after_forward"
_REPLICAS, _CPU, _GPUS = "sharding.replicas", "sharding.cpu_offload", "hardware.gpus"
_CONTEXT, _CHUNK = "sharding.context_parallel", "sharding.mlp_chunk_tokens"
_BLOCKS, _TENSOR = "sharding.checkpointed_blocks", "sharding.tensor_parallel"

CHANGES_NUMBERS = {
    "training.optim": "8-bit optimizer states",
    "sharding.precision": "bf16 in place of fp32",
    "sharding.quantize": "4-bit frozen weights",
}
MOST_GPUS = 1024
_CHUNKS, _LEAST_CHUNK = 8, 512  # with so many chunks, the peak is no longer in the MLP
_WORTH_IT = 0.97  # a setting is changed for speed only if the step then takes under this share of the time
_WORTH_SPARING = 0.99  # the same for checkpointing fewer blocks, which costs nothing but spare memory
_WAITING = 0.05  # other layouts are tried for a step that waits for more than this share
_PROMISING = 1.1  # and searched, if the step takes under this multiple of the time before anything else is changed
_MOST_GUESSES = 4  # at how many blocks to checkpoint


class Search:
    """`report` is given each plan as it is traced."""

    def __init__(self, plan: Plan, report: Callable[[Plan], None] = lambda _: None) -> None:
        self.job, self._model, self._report = plan.job, plan.trace, report
        self._heads = shared_heads(self.job.config.get_text_config()) or 1
        reference = plan.reference.splits if self.job.objective.reference and plan.reference else plan.trace.splits
        self._splits = {key: sorted(set(sizes) & set(reference[key])) for key, sizes in plan.trace.splits.items()}
        self._plain = self._in_layout(dict.fromkeys(self._splits, 1))
        self._tried: dict[frozenset[Any], Plan] = {frozenset(): plan}

    def _try(self, settings: Overrides) -> Plan:
        overrides = {key: value for key, value in settings.items() if self.job.value(key) != value}
        key = frozenset(overrides.items())
        if key not in self._tried:
            self._tried[key] = replace(Plan.of(self.job.changed(overrides)), overrides=overrides)
            self._report(self._tried[key])
        return self._tried[key]

    def _value(self, settings: Overrides, key: str) -> Any:
        return settings.get(key, self.job.value(key))

    def best(self, gpus: int | None = None) -> Plan | None:
        """Whatever leaves the numbers as they are comes first, CPU offload included."""
        cluster = {_GPUS: gpus or self.job.hardware.gpus}
        for lossy in chain([{}], self._lossy()):
            for on_host in (False, True):
                if found := self._fastest({**cluster, **lossy, _CPU: on_host}):
                    return found
            if not self._can_fit(cluster[_GPUS]):  # which spares the traces of all that lies between
                break
        return None

    def without_cpu_offload(self) -> Plan | None:
        """For those who would trade exact numbers for a step that stays on the GPU."""
        return next(filter(None, (self._fastest({**lossy, _CPU: False}) for lossy in self._lossy())), None)

    def fewest_gpus(self) -> Plan | None:
        """On more GPUs than the job has, in whole nodes once one is full."""
        node, now = self.job.hardware.gpus_per_node, self.job.hardware.gpus
        counts = [count for count in [*range(1, node), *range(node, MOST_GPUS + 1, node)] if count > now]
        if host := self.job.hardware.host_memory_bytes:
            counts = [count for count in counts if min(count, node) * PROCESS_BYTES <= host]
        if not counts or not self._can_fit(counts[-1]):
            return None
        # The answer is mostly a small one, so double towards it before halving.
        low, high = 0, 0
        while not self._can_fit(counts[high]):
            low, high = high + 1, min(2 * high + 1, len(counts) - 1)
        found = counts[bisect_left(counts, True, low, high, key=self._can_fit)]
        # A count that divides the heads may fit where a larger one does not.
        even = [count for count in reversed(counts) if count < found and self._heads % count == 0]
        return self.best(min([found, *takewhile(self._can_fit, even)]))

    def _can_fit(self, gpus: int) -> bool:
        """With any settings at all."""
        smallest = {**self._plain, **[{}, *self._lossy()][-1], _GPUS: gpus}
        offloaded = self._most_divided({**smallest, _CPU: True})
        if offloaded.fits or (offloaded.spare_bytes < 0 and offloaded.job.sharding.activation_offload):
            return offloaded.fits
        return self._most_divided({**smallest, _CPU: False}).fits

    def _lossy(self) -> Iterator[dict[str, Any]]:
        """Each on top of the ones before. None changes which weights are trained."""
        job, precision = self.job, self.job.sharding.precision
        optimizer = None if job.has_adapters or job.args.optim_args else job.value("training.optim")
        so_far: dict[str, Any] = {}
        steps = [
            (precision == "fp32", {"sharding.precision": "mixed"}),
            (job.has_adapters and not job.sharding.quantize and self._can_pack(), {"sharding.quantize": "nf4"}),
            (optimizer in ADAMW, {"training.optim": EIGHT_BIT}),
            (optimizer in (*ADAMW, EIGHT_BIT) and precision != "bf16", {"sharding.precision": "bf16"}),
        ]
        for applies, setting in steps:
            if applies:
                so_far = so_far | setting
                yield so_far

    def _can_pack(self) -> bool:
        """nf4 refuses some models and adapters, which only building them shows."""
        try:
            self._try({**self._plain, "sharding.quantize": "nf4"})
        except UserError:
            return False
        return True

    def _group_sizes(self, settings: Overrides) -> list[int]:
        """From the job's own up: those that give every rank a like share of the heads, and all ranks together."""
        gpus, heads = (each // self._value(settings, _TENSOR) for each in (self._value(settings, _GPUS), self._heads))
        own = math.gcd(self.job.sharding.context_parallel, gpus)
        even = [size for size in divisors(gpus) if size > own and (heads % size == 0 or size % heads == 0)]
        return sorted({own, *even, gpus}) if self._model.splittable else [own]

    def _lean(self, storage: Overrides, group: int, *, chunked: bool) -> Plan:
        """With room for one example. Activations are offloaded, unless it is only the host that then has no room."""
        tokens = math.ceil(self.job.longest / group / self._value(storage, _TENSOR))
        settings = {**storage, _REPLICAS: 1, _RESHARD: True, _CHECKPOINTING: "full", _OFFLOAD: True, _CONTEXT: group}
        settings[_BLOCKS] = None
        if self.job.data.micro_batch_tokens:
            settings[_TOKENS] = tokens
        chunk = max(_LEAST_CHUNK, 2 ** (tokens // _CHUNKS).bit_length() // 2)
        if chunked and self._model.chunkable and chunk < (self.job.sharding.mlp_chunk_tokens or tokens):
            settings[_CHUNK] = chunk
        lean = self._try(settings)
        if lean.fits_host or lean.spare_bytes < 0:
            return lean
        return self._try(lean.overrides | {_OFFLOAD: False})

    def _leanest(self, storage: Overrides) -> Plan:
        """If this does not fit, nothing does that keeps weights, gradients and states so."""
        lean = self._lean(storage, self._group_sizes(storage)[0], chunked=False)
        # Only the activations are left to shrink, and with them the reserve.
        activations, on_host = lean.breakdown[ACTIVATIONS], peak(lean.trace.spans, on_host=True)[ACTIVATIONS]
        hardware = lean.job.hardware
        room_on_host = (hardware.host_memory_bytes or math.inf) - lean.node_bytes + on_host * hardware.ranks_per_node
        hopeless = lean.spare_bytes + (1 + FRAGMENTATION) * activations < 0 or room_on_host < 0
        return lean if lean.fits or hopeless else self._most_divided(storage)

    def _most_divided(self, storage: Overrides) -> Plan:
        """MLP chunks, and the largest group that divides the heads. If that is not enough, all ranks in one group."""
        own, *larger = self._group_sizes(storage)
        even = self._lean(storage, max([own, *(size for size in larger if self._heads % size == 0)]), chunked=True)
        return even if even.fits else self._lean(storage, max([own, *larger]), chunked=True)

    def _plainest(self, storage: Overrides, lean: Plan) -> Plan:
        """Smaller groups, a whole MLP and no activation offload, each as far as it still fits."""
        sizes = self._group_sizes(storage)
        for group in [size for size in reversed(sizes) if size < lean.job.sharding.context_parallel]:
            smaller = self._lean(storage, group, chunked=True)
            if not smaller.fits or lean.speed().step_seconds < _WORTH_IT * smaller.speed().step_seconds:
                break
            lean = smaller
        for setting in ({_CHUNK: self.job.sharding.mlp_chunk_tokens}, {_OFFLOAD: False}):
            plainer = self._try(lean.overrides | setting)
            lean = plainer if plainer.fits else lean
        return lean

    def _in_layout(self, sizes: dict[str, int]) -> dict[str, Any]:
        """With micro-batches that hold as much as the job's."""
        group = self.job.sharding.context_parallel * sizes[_TENSOR]
        return {**sizes, _TOKENS: self.job.data.micro_batch_tokens and -(-self.job.budget // group)}

    def _fastest(self, storage: dict[str, Any]) -> Plan | None:
        """Plain FSDP, unless a layout that splits the weights fits where that does not, or is clearly faster."""
        chosen = dict.fromkeys(self._splits, 1)
        best = self._fastest_in(storage | self._plain)
        for key in self._splits:
            for size in self._sizes_to_search(storage, chosen, key, best):
                sizes = chosen | {key: size}
                if best and size != self.job.value(key) and (promising := self._split(best, key, size)).fits:
                    other: Plan | None = self._faster(promising)
                else:
                    other = self._fastest_in(storage | self._in_layout(sizes))
                if other and (best is None or other.speed().step_seconds < _WORTH_IT * best.speed().step_seconds):
                    best, chosen = other, sizes
        return best

    def _sizes_to_search(self, storage: Overrides, chosen: dict[str, int], key: str, best: Plan | None) -> list[int]:
        """Of one more way to split the weights: the job's own size, or else the most promising inside a node."""
        gpus = self._value(storage, _GPUS)
        node = math.gcd(gpus, min(gpus, self.job.hardware.gpus_per_node))
        sizes = [size for size in self._splits[key] if size > 1 and gpus % size == 0]
        if key == _TENSOR:
            sizes = [size for size in sizes if node % size == 0 and not self._value(storage, "sharding.quantize")]
        if self.job.value(key) in sizes:
            return [self.job.value(key)]
        sizes = [size for size in sizes if node % size == 0]
        if best is None:  # splitting makes the gathered blocks smaller, and leaves the shards as they are
            lean = self._leanest({**storage, **self._in_layout(chosen)})
            freed = (1 + FRAGMENTATION) * (lean.breakdown[GATHERED] + lean.breakdown[ACTIVATIONS])
            return sizes[-1:] if lean.fits_host and lean.spare_bytes + freed > 0 else []
        if best.speed().waiting_share < _WAITING and best.job.sharding.context_parallel == 1:
            return []
        seconds = {size: self._split(best, key, size).speed().step_seconds for size in sizes}
        promising = [size for size in sizes if seconds[size] < _PROMISING * best.speed().step_seconds]
        return sorted(promising, key=seconds.__getitem__)[:1]

    def _split(self, plan: Plan, key: str, size: int) -> Plan:
        """With as many tokens on each GPU. A tensor group takes the place of a context group."""
        job, context = plan.job, plan.job.sharding.context_parallel
        settings = {key: size, _REPLICAS: math.gcd(job.sharding.replicas, job.hardware.gpus // size)}
        if key == _TENSOR:
            settings |= {_CONTEXT: context // math.gcd(context, size), _TOKENS: job.budget // context}
        return self._try(plan.overrides | settings)

    def _fastest_in(self, storage: dict[str, Any]) -> Plan | None:
        # From the job's own settings, where they fit, so that as few as possible change.
        gpus, sharding = storage.get(_GPUS, self.job.hardware.gpus), self.job.sharding
        best = self._tried[frozenset()]
        if not best.fits or any(self.job.value(key) != value for key, value in storage.items()):
            if not (lean := self._leanest(storage)).fits:
                return None
            groups = [sharding.replicas * storage[key] for key in self._splits]
            divides = gpus % math.lcm(*groups, sharding.context_parallel * storage[_TENSOR]) == 0
            best = own if divides and (own := self._try(storage)).fits else self._plainest(storage, lean)
        return self._faster(best)

    def _faster(self, best: Plan) -> Plan:
        """From a plan that fits."""
        # With larger micro-batches a step may no longer wait, and then gains from less checkpointing after all.
        stages = (self._activation_options, self._token_options, self._activation_options, self._traffic_options)
        for options in (self._group_options, *stages):
            start = best
            for option in options(start):
                other = self._try(start.overrides | option)
                if not other.fits:
                    break
                if other.speed().step_seconds < _WORTH_IT * best.speed().step_seconds:
                    best = other
        return self._with_fewer_checkpointed(best)

    def _with_fewer_checkpointed(self, plan: Plan) -> Plan:
        """Memory grows about evenly with the blocks that are not checkpointed, so a few guesses find the most."""
        sharding, blocks = plan.job.sharding, plan.trace.blocks
        if sharding.activation_checkpointing == "none" or sharding.activation_offload:
            return plan
        start = blocks if sharding.checkpointed_blocks is None else min(sharding.checkpointed_blocks, blocks)
        best, count, too_few = plan, start, -1
        each = (1 + FRAGMENTATION) * plan.block_bytes
        for _ in range(_MOST_GUESSES):
            guess = max(count - int(best.spare_bytes // max(each, 1)), too_few + 1)
            # Computing a block again is at most a third of its time.
            if guess >= count or (start - guess) / blocks / 3 < 1 - _WORTH_SPARING:
                break
            other = self._try(plan.overrides | {_BLOCKS: guess})
            each = (best.spare_bytes - other.spare_bytes) / (count - guess)
            best, count, too_few = (other, guess, too_few) if other.fits else (best, count, guess)
        return best if best.speed().step_seconds < _WORTH_SPARING * plan.speed().step_seconds else plan

    def _group_options(self, plan: Plan) -> list[dict[str, Any]]:
        """Where a step has fewer examples than there are groups, larger groups put the idle GPUs to work."""
        job, examples = plan.job, plan.busy_groups
        sizes = [size for size in self._group_sizes(plan.overrides) if size >= job.sharding.context_parallel]
        tensor, tokens = job.sharding.tensor_parallel, job.data.micro_batch_tokens
        wanted = [size for smaller, size in pairwise(sizes) if examples < job.hardware.gpus // (smaller * tensor)]
        return [{_CONTEXT: size, _TOKENS: tokens and -(-job.longest // (size * tensor))} for size in wanted[-1:]]

    @staticmethod
    def _activation_options(plan: Plan) -> list[dict[str, Any]]:
        """Each needs more memory than the one before."""
        # A block seldom keeps under a third of what it has at its fullest. That spares a hopeless trace.
        hopeless = plan.trace.blocks * plan.block_bytes / 3 > plan.spare_bytes + plan.breakdown[ACTIVATIONS]
        modes = ("full", "selective") if hopeless else ("full", "selective", "none")
        return [{_CHECKPOINTING: mode, _OFFLOAD: False, _BLOCKS: None} for mode in modes]

    @staticmethod
    def _token_options(plan: Plan) -> list[dict[str, Any]]:
        """Fewer passes gather the weights less often. Each needs more memory than the one before."""
        job, batch = plan.job, plan.batch
        if job.budget < job.data.max_length * job.objective.sequences:  # the user's word on how long the examples are
            return []

        def seconds(times: int) -> float:
            """With micro-batches `times` as large, by scaling this trace, which spares a new one."""
            passes = math.ceil(batch.passes / times)
            return plan.speed(batch=Batch(batch.tokens, passes, batch.fill * batch.passes / passes)).step_seconds

        options, times = [], 1
        while seconds(batch.passes) < _WORTH_IT * seconds(times):
            times *= 2
            options.append({_TOKENS: job.budget // job.sharding.group_size * times})
        return options

    @staticmethod
    def _traffic_options(plan: Plan) -> list[dict[str, Any]]:
        """Less traffic helps only a step that waits. Each needs more memory than the one before."""
        if plan.speed().waiting_share < 1 - _WORTH_IT:
            return []
        hardware, replicas = plan.job.hardware, plan.job.sharding.replicas
        shards = sum(plan.breakdown[kind] for kind in (WEIGHTS, GRADIENTS, OPTIMIZER))
        smallest = math.lcm(hardware.gpus_per_node, plan.job.sharding.expert_parallel)
        counts = [
            replicas * 2**power
            for power in range(1, 8)
            if hardware.gpus % (replicas * 2**power * smallest) == 0 and shards * (2**power - 1) < plan.spare_bytes
        ]
        return [*({_REPLICAS: count} for count in counts), {_RESHARD: False}]
