"""What people call on a model that `fully_shard` alone would break: each works, or fails with the remedy."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import torch

from ..models.names import unwrap
from ..runtime import ranks
from ..runtime.errors import UserError
from ..runtime.region import local
from ..weights.exporter import AdapterOptions
from ..weights.shards import model_tensors, reshard
from .parking import refuse_if_parked

# Options of `save_pretrained` that change nothing in the result, and the defaults of others.
_NO_MATTER = {"is_main_process", "safe_serialization", "save_function", "token"}
_USUAL = {"push_to_hub": False, "save_peft_format": True, "save_original_format": True, "distributed_checkpoint": False}


class ModelHooks:
    """Hooks and methods on one sharded model. `load` reads its weights, if that is still to do."""

    def __init__(
        self, model: Any, class_name: str, device: torch.device, load: Callable[[], None], save: Callable[..., None]
    ) -> None:
        self._model, self._device, self._load, self._save = model, device, load, save
        self._held = 0
        self._takes_use_cache = "use_cache" in inspect.signature(unwrap(model).forward).parameters
        model.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True)
        model.register_forward_hook(self._after)
        # Trainer decides by this name whether label smoothing shifts the labels.
        model._get_name = lambda: class_name
        model.__deepcopy__ = _refuse_copy
        if hasattr(model, "generate"):
            model.generate = self._together(model.generate)
        if hasattr(model, "save_pretrained"):
            model.save_pretrained = self._save_pretrained
        if unwrap(model) is not model:
            model.merge_and_unload = _refuse_merge
            unwrap(model).register_forward_pre_hook(self._to_device, prepend=True, with_kwargs=True)

    @contextmanager
    def root_gathered(self) -> Iterator[None]:
        """The weights outside the blocks, such as the head's, are whole and plain tensors in here."""
        refuse_if_parked(self._model)
        self._load()
        self._model.unshard()
        self._held += 1
        try:
            yield
        finally:
            self._held -= 1
            self._after()

    def _before(self, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._load()
        learning = (model.training and torch.is_grad_enabled()) or kwargs.get("labels") is not None
        if learning and self._takes_use_cache and kwargs.get("use_cache") is None:
            return args, {**kwargs, "use_cache": False}
        return None

    def _to_device(self, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # PEFT's `generate` goes round the root, which would do this. Under CPU offload, `generate` has put
        # the inputs where the shards are.
        return args, {key: each.to(self._device) if torch.is_tensor(each) else each for key, each in kwargs.items()}

    def _after(self, *_: Any) -> None:
        # FSDP keeps some units gathered for a backward pass. With none to come they would go stale at the next
        # update, and an optimizer made meanwhile would take them for the parameters.
        if not torch.is_grad_enabled() and not self._held:
            reshard(self._model)

    def _together(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(generate)
        def together(*args: Any, **kwargs: Any) -> Any:
            ranks.expect_everyone("generate()")
            with torch.no_grad(), self.root_gathered():
                return generate(*args, **kwargs)

        return together

    def _save_pretrained(self, save_directory: Any, max_shard_size: int | str | None = None, **options: Any) -> None:
        """A script calls this after all its training. So the model is saved even if an option can't be followed."""
        for_peft = {each.name: options.pop(each.name) for each in fields(AdapterOptions) if each.name in options}
        if self._is_own_state(options.get("state_dict")):
            del options["state_dict"]
        unknown = [key for key, value in options.items() if key not in _NO_MATTER and value != _USUAL.get(key)]
        try:
            self._save(save_directory, file_bytes=max_shard_size, options=AdapterOptions(**for_peft))
        except ValueError as error:
            if not (for_peft or max_shard_size):
                raise
            self._save(save_directory)
            raise UserError(f"{error}\nThe model is saved in {save_directory} without the options.") from None
        if unknown:
            raise UserError(
                f"save_pretrained() of a sharded model can't follow {', '.join(unknown)}.\n"
                f"The model is saved in {save_directory} without that."
            )

    def _is_own_state(self, state: Any) -> bool:
        def places(tensors: Any) -> dict[str, int]:
            return {name: local(each).data_ptr() for name, each in tensors.items() if torch.is_tensor(each)}

        return state is not None and all(ranks.gather(places(state) == places(model_tensors(self._model))))


def _refuse_copy(memo: Any) -> None:
    raise UserError(
        "A sharded model can't be copied. Copy it before it is sharded, or load it again.\n"
        "A frozen reference model can be sharded too: shard_model(reference.requires_grad_(False))."
    )


def _refuse_merge(*_: Any, **__: Any) -> None:
    raise UserError(
        "merge_and_unload() needs whole weights, and this model is sharded.\n"
        "Save the adapter, then run: hf-fsdp2 export ADAPTER OUT --merge"
    )
