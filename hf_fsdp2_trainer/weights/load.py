"""Fill a sharded model. Each rank reads its own shards, or is sent them by rank 0."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..models import nf4
from ..models.names import plain_name
from ..models.quantisation import FORMATS
from ..models.source import Source
from ..runtime import activity, ranks
from ..runtime.console import say
from ..runtime.errors import UserError
from ..runtime.region import Region, local
from .keys import Conversion, adapter_keys
from .new_rows import BaseWeights
from .pretrained import complete_files, fetch_weights, open_file, quantisation_of, weights_at_hand
from .shards import distinct, model_tensors, receive, send
from .stored import Stored, held


def assign(param: torch.Tensor, rows: torch.Tensor) -> None:
    """Write this rank's shard of a parameter or buffer. `rows` is on the host, in the file's type."""
    activity.note()
    if nf4.is_packed(param):
        nf4.fill(local(param), rows)
    else:
        local(param).copy_(rows)


class Targets:
    """The tensors of a model that are to be filled."""

    def __init__(self, model: nn.Module, *, only: Collection[str] | None = None, skip: Collection[str] = ()):
        tensors = model_tensors(model)
        skipped = {id(tensors[name]) for name in skip if name in tensors}
        chosen = tensors if only is None else {name: tensors[name] for name in only}
        self.tensors = {name: each for name, each in distinct(chosen).items() if id(each) not in skipped}

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape in a file, which a 4-bit weight does not have in the model."""
        return nf4.source_shape(self.tensors[name])

    def region(self, name: str) -> Region:
        """What this rank needs of the tensor in a file."""
        region = Region.of(self.tensors[name], self.shape(name))
        if nf4.is_packed(self.tensors[name]) and region.parts[1] > 1:
            raise UserError(f"sharding.quantize packs whole rows, and {plain_name(name)} is split by columns.")
        return region

    def checked(self, find: Callable[[str], Stored | None], where: str) -> dict[str, Stored]:
        """What `find` gives for each target, once all are known to be there and of the right shape."""
        present = {name: tensor for name in self.tensors if (tensor := find(name))}
        if missing := [plain_name(name) for name in self.tensors if name not in present]:
            more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
            raise UserError(
                f"{where} has no weights for {', '.join(missing[:3])}{more}. "
                "Its files are incomplete, or belong to another architecture than its config."
            )
        for name, tensor in present.items():
            target = self.tensors[name]
            if tensor.shape != self.shape(name):
                raise UserError(
                    f"{where}: {plain_name(name)} has shape {list(tensor.shape)}, but the model needs "
                    f"{list(self.shape(name))}. The weights and the config do not belong together."
                )
            if isinstance(target, nn.Parameter) and target.is_floating_point() and tensor.dtype.itemsize == 1:
                raise UserError(f"{where}: {plain_name(name)} is quantized. Use the unquantized model.")
        return present

    def read_own_rows(self, found: Mapping[str, Stored]) -> None:
        for name, target in self.tensors.items():
            assign(target, found[name].part(self.region(name)))

    def deal_rows(self, find: Callable[[], dict[str, Stored]]) -> None:
        """Rank 0 reads one shard at a time and sends it to the ranks that hold it. Collective."""
        found = ranks.together(lambda: find() if ranks.rank() == 0 else {})
        dtypes = ranks.on_main(lambda: {name: tensor.dtype for name, tensor in found.items()})
        regions = ranks.gather({name: self.region(name) for name in self.tensors})
        problems: list[str] = []
        for name, target in self.tensors.items():
            if ranks.rank() == 0:
                problems += self._deal(name, found.pop(name), [theirs[name] for theirs in regions])
            else:
                assign(target, receive(self.region(name).shape, dtypes[name], 0))
        if problems := ranks.on_main(lambda: problems):
            raise UserError(f"the weights can't be read: {problems[0]}")

    def _deal(self, name: str, tensor: Stored, regions: list[Region]) -> list[str]:
        problems = []
        for region in {each.runs: each for each in regions}.values():
            try:
                rows = tensor.part(region)
            except (OSError, UserError) as error:
                # The other ranks are waiting for rows, and can be told only afterwards.
                problems.append(str(error))
                rows = torch.zeros(region.shape, dtype=tensor.dtype)
            for rank, theirs in enumerate(regions):
                if theirs.runs == region.runs and rank == 0:
                    assign(self.tensors[name], rows)
                elif theirs.runs == region.runs:
                    send(rows, rank)
        return problems


def load_pretrained(model: nn.Module, source: Source, *, skip: Collection[str] = ()) -> None:
    """Read every parameter and persistent buffer that is not in `skip`. Collective."""
    targets = Targets(model, skip=skip)
    if not targets.tensors:
        return
    with activity.paused():
        ranks.on_main(lambda: fetch_weights(source))

    def find() -> dict[str, Stored]:
        base = BaseWeights(model, weights_at_hand(source), source.vocabulary)
        if ranks.rank() == 0:
            _check_ties(base.conversion, source)
        return targets.checked(base.find, source.name)

    if kind := FORMATS.get(quantisation_of(source).get("quant_method", "")):
        say(f"{source.name} is stored in {kind}, and is dequantised as it loads.")
    listings = ranks.gather(_listing(source.folder))
    if listings[0] and all(listing == listings[0] for listing in listings):
        ranks.together(lambda: targets.read_own_rows(find()))
    else:
        if len(listings) > 1:
            reason = "not every rank can see its files" if listings[0] else "its files are not safetensors"
            say(f"Rank 0 reads {source.name} for all ranks, because {reason}.")
        targets.deal_rows(find)


def load_from_rank0(model: nn.Module, tensors: dict[str, torch.Tensor] | None, *, skip: Collection[str] = ()) -> None:
    """The same from rank 0's `tensors`, keyed by the model's own names. The dict is emptied. Collective."""
    targets = Targets(model, skip=skip)
    everything = model_tensors(model)

    def find() -> dict[str, Stored]:
        assert tensors is not None
        given = {id(everything[name]): held(tensor) for name, tensor in tensors.items() if name in everything}
        tensors.clear()
        return targets.checked(lambda name: given.get(id(everything[name])), "the model")

    targets.deal_rows(find)


def open_adapter(folder: Path) -> dict[str, Stored]:
    for name in ("adapter_model.safetensors", "adapter_model.bin"):
        if (folder / name).is_file():
            return open_file(folder / name)
    raise UserError(f"{folder} has no adapter_model.safetensors.")


def adapter_tensors(model: Any, file: Mapping[str, Stored], where: str) -> dict[str, Stored]:
    """An adapter file's tensors under the model's names. It may hold weights of the base model as well."""
    required = adapter_keys(model)
    known = required
    if not set(file) <= set(required):
        known = {name: name for name in model_tensors(model)} | adapter_keys(model, embeddings=True) | required
    if unknown := sorted(set(file) - set(known)):
        raise UserError(f"{where} holds {unknown[0]}, which the model does not have. Is it another model's?")
    found = {name: file.get(key) for key, name in known.items() if key in file or key in required}
    return Targets(model, only=found).checked(found.get, where)


def load_adapter(model: nn.Module, folder: str | Path) -> None:
    """Read a PEFT adapter into a sharded `PeftModel`. Only rank 0 has to see the folder. Collective."""

    def find() -> dict[str, Stored]:
        return adapter_tensors(model, open_adapter(Path(folder)), str(folder))

    Targets(model, only=ranks.on_main(lambda: list(find()))).deal_rows(find)


def _listing(folder: Path) -> list[tuple[str, int]]:
    """The weight files, if this rank can read slices of them."""
    try:
        return [(file.name, file.stat().st_size) for file in complete_files(folder) if file.suffix == ".safetensors"]
    except (OSError, UserError):
        return []


def _check_ties(conversion: Conversion, source: Source) -> None:
    for name, tensor in conversion.tensors.items():
        for other in conversion.tied_to(name)[1:]:
            tied, rows = conversion.tensors.get(other), min(tensor.rows, 64)
            if tied and tied.shape == tensor.shape and not tied.read(0, rows).equal(tensor.read(0, rows)):
                raise UserError(
                    f"{source.name}: the config ties {name} to {other}, but the files hold different values "
                    'for them. Set "tie_word_embeddings": false in its config.json.'
                )
