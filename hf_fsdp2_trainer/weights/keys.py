"""transformers' conversion between the tensors on disk and a model's, both ways, without reading any."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from peft import get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from ..models.names import active_adapters, peft_name, plain_name, unwrap
from ..runtime.errors import UserError
from .stored import Stored, computed, held


def plain_view(model: nn.Module) -> Any:
    """The model as transformers built it, sharing its tensors.

    Conversions are looked up by class and by path. FSDP changes the first, and PEFT the second.
    """

    def view(module: Any) -> Any:
        if isinstance(module, AuxiliaryTrainingWrapper):
            return view(module.original_module)
        if isinstance(module, BaseTunerLayer):
            return view(module.get_base_layer())
        counterpart = object.__new__(next(cls for cls in type(module).__mro__ if not issubclass(cls, FSDPModule)))
        children = {name: child if child is None else view(child) for name, child in module._modules.items()}
        vars(counterpart).update(vars(module), _modules=children)
        return counterpart

    return view(unwrap(model))


def adapter_keys(model: Any, adapter: str | None = None, *, embeddings: bool = False) -> dict[str, str]:
    """For each key of a PEFT adapter file, the model's name for that tensor."""
    marks = {name: torch.empty(1, 1, device="meta") for name in model.state_dict()}
    names = {id(mark): name for name, mark in marks.items()}
    adapter = adapter or active_adapters(model)[0]
    saved = get_peft_model_state_dict(model, marks, adapter, save_embedding_layers=embeddings)
    return {peft_name(key): names[id(mark)] for key, mark in saved.items()}


@dataclass
class _Group:
    """Tensors on disk that one converter turns into tensors of the model, such as a layer's experts."""

    converter: Any
    keys: dict[str, list[str]] = field(default_factory=dict)
    """By the pattern that matched them, in natural order."""
    names: list[str] = field(default_factory=list)


class Conversion:
    """How the tensors in `files` and those of `model` correspond."""

    def __init__(self, model: nn.Module, files: Mapping[str, Stored]) -> None:
        self.model = plain_view(model)
        self._is_pretrained = isinstance(self.model, PreTrainedModel)
        self.files = files
        self.tensors: dict[str, Stored] = {}
        """What the files hold, under the model's plain names."""
        self.unused: list[str] = []
        self._renamed: dict[str, str] = {}
        self._groups: dict[str, _Group] = {}
        self._latest: dict = {}
        self._state = self.model.state_dict(keep_vars=True)
        self._ties: dict[int, list[str]] = {}
        for name, tensor in self._state.items():
            self._ties.setdefault(id(tensor), []).append(name)
        self._transforms = get_model_conversion_mapping(self.model) if self._is_pretrained else []
        self._match()
        for first, group in self._groups.items():
            self.tensors |= self._converted(first, group)

    def _match(self) -> None:
        renamings = [each for each in self._transforms if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in self._transforms if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        prefix = getattr(self.model, "base_model_prefix", None)
        for key in sorted(self.files, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, self._state)
            if name not in self._state and key in self._state:
                name, pattern = key, None
            if name not in self._state:
                self.unused.append(key)
            elif pattern is None:
                self._renamed[key] = name
                self.tensors[name] = self.files[key]
            else:
                group = self._groups.setdefault(name, _Group(by_pattern[pattern]))
                group.keys.setdefault(pattern, []).append(key)

    def _converted(self, first: str, group: _Group) -> dict[str, Stored]:
        def run(get: Any, part: slice = slice(None)) -> dict[str, torch.Tensor]:
            converter = copy.deepcopy(group.converter)
            for pattern, keys in group.keys.items():
                for key in keys[part]:
                    converter.add_tensor(first, key, pattern, get(self.files[key]))
            made = converter.convert(first, model=self.model, config=self.model.config)
            return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

        try:
            outputs = run(Stored.meta)
        except (RuntimeError, ValueError) as error:
            raise UserError(f"the tensors that make up {first} are incomplete or misshapen: {error}") from None
        group.names = list(outputs)
        if not _stacks_rows(group.converter):
            return computed(outputs, lambda: run(Stored.whole), self._latest)

        # Each row is one expert's files, so a rank reads only its own experts.
        def read(start: int, stop: int) -> torch.Tensor:
            if start == stop:
                return torch.empty(0, *outputs[first].shape[1:], dtype=outputs[first].dtype)
            return run(Stored.whole, slice(start, stop))[first]

        return {first: Stored(tuple(outputs[first].shape), outputs[first].dtype, read)}

    def tied_to(self, name: str) -> list[str]:
        """`name`, and the other names of the same tensor."""
        return [name, *(other for other in self._ties.get(id(self._state.get(name)), []) if other != name)]

    def find(self, name: str) -> Stored | None:
        """The tensor with this name, with or without PEFT's wrappers. Files hold a tied one under any of its names."""
        return next((self.tensors[each] for each in self.tied_to(plain_name(name)) if each in self.tensors), None)

    def to_disk(self, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
        """The model's tensors under the files' keys. Tied names give the same object."""
        covered = {id(tensors[name]) for name in self.tensors if name in tensors}
        rest: dict[str, Stored] = {}
        for name in sorted(tensors, key=lambda name: name in getattr(self.model, "all_tied_weights_keys", ())):
            if id(tensors[name]) not in covered:
                covered.add(id(tensors[name]))
                rest[name] = tensors[name]
        if self.files and self._is_pretrained:
            self.model._weight_conversions = [each for each in self._transforms if each.was_used()]
        result = {key: tensors[name] for key, name in self._renamed.items()}
        for group in self._groups.values():
            result |= self._reverted(tensors, group.names)
        if rest:
            result |= self._reverted_apart(rest)
        return result

    def _reverted(self, tensors: Mapping[str, Stored], names: Iterable[str]) -> dict[str, Stored]:
        def run(get: Any) -> dict[str, torch.Tensor]:
            return loading.revert_weight_conversion(self.model, {name: get(tensors[name]) for name in names})

        return computed(run(Stored.meta), lambda: run(Stored.whole), self._latest)

    def _reverted_apart(self, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
        """With no files to go by: the keys that `save_pretrained` would write."""
        if not self._is_pretrained:
            return dict(tensors)
        marks = {name: tensor.meta() for name, tensor in tensors.items()}
        names = {id(mark): name for name, mark in marks.items()}
        saved = loading.revert_weight_conversion(self.model, marks)
        result = {key: tensors[names[id(mark)]] for key, mark in saved.items() if id(mark) in names}
        # Reading back what was converted shows which tensors have to be converted together.
        converted = {key: held(mark) for key, mark in saved.items() if id(mark) not in names}
        for group in Conversion(self.model, converted)._groups.values() if converted else ():
            result |= self._reverted(tensors, group.names)
        if missing := set(saved) - set(result):
            raise NotImplementedError(f"transformers' conversion to {min(missing)} can't be followed")
        return result


def _stacks_rows(converter: Any) -> bool:
    first, *others = converter.operations
    return (
        type(first) is loading.MergeModulelist
        and first.dim == 0
        and all(type(other) is loading.Concatenate and other.dim > 0 for other in others)
    )
