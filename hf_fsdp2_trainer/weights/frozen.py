"""Which frozen tensors still have the base model's values. Only those may be left out of what is saved."""

from collections.abc import Collection, Mapping

import torch
import xxhash
from torch import nn

from ..models import nf4
from ..models.adapter_settings import redone_at_load
from ..models.names import adapters_of
from ..models.source import Source
from ..runtime import activity, ranks
from ..runtime.region import local
from .keys import Conversion, plain_view
from .pretrained import weights_at_hand
from .shards import model_tensors
from .stored import Stored, as_bytes, held

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class FrozenWeights:
    """A script may edit a frozen weight, or train it for a while and freeze it again. So values are compared."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._digests: dict[str, int] = {}

    def note(self, other_than: Collection[str]) -> None:
        """The frozen tensors have the base model's values now, except those named."""
        tensors = model_tensors(self._model)
        others = {id(tensors[name]) for name in other_than}
        frozen = {name: each for name, each in tensors.items() if not each.requires_grad and id(each) not in others}
        self._digests = {name: _digest(each) for name, each in frozen.items()}

    def changed(self) -> set[str]:
        """Those that had the base model's values, and no longer have. Collective."""
        tensors = model_tensors(self._model)
        mine = {name for name, old in self._digests.items() if name in tensors and _digest(tensors[name]) != old}
        return set().union(*ranks.gather(mine))

    def own(self) -> set[str]:
        """The base model's tensors whose values its files can't supply. Collective."""
        changed, base = self.changed(), base_tensors(self._model)
        own = {name for name in base if name in changed or name not in self._digests}
        return {name for name in own if not nf4.is_packed(base[name])}  # a 4-bit weight has no form in a file


def base_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The model's tensors without its adapters'."""
    tensors = model_tensors(model)
    base = {id(tensor) for tensor in plain_view(model).state_dict(keep_vars=True).values()}
    return {name: each for name, each in tensors.items() if id(each) in base}


def _digest(tensor: torch.Tensor) -> int:
    """Of the sum of each row's bits, which takes one pass on the device and no copy."""
    bits = local(tensor).contiguous().view(_INTEGERS.get(tensor.element_size(), torch.int64))
    activity.note()
    return xxhash.xxh3_64_intdigest(as_bytes(bits.unsqueeze(-1).flatten(1).sum(1, dtype=bits.dtype).cpu()))


def edited(model: nn.Module, values: Mapping[str, torch.Tensor], source: Source | None) -> list[str]:
    """The frozen ones among a loaded model's `values` that are not what the source's files hold."""
    tensors = base_tensors(model)
    names = [name for name in values if name in tensors and not tensors[name].requires_grad]
    if any(map(redone_at_load, adapters_of(model).values())):
        adapted = {path for path, layer in model.named_modules() if getattr(layer, "lora_A", None)}
        names = [name for name in names if name.removesuffix(".base_layer.weight") not in adapted]
    if not names or not (files := weights_at_hand(source)):
        return []
    conversion = Conversion(model, files)
    found = {name: stored for name in names if (stored := conversion.find(name))}
    # A buffer that the files lack is made anew at each load.
    new = [name for name in names if name not in found and isinstance(tensors[name], nn.Parameter)]
    return new + [name for name, stored in found.items() if not _equal(stored, held(values[name]))]


def _equal(stored: Stored, loaded: Stored) -> bool:
    blocks = zip(stored.to(loaded.dtype).blocks(), loaded.blocks(), strict=True)
    return stored.shape == loaded.shape and all(theirs.equal(ours) for theirs, ours in blocks)
