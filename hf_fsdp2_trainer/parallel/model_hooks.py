"""What people call on a model that `fully_shard` alone would break: each works, or fails with the remedy."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..models.names import unwrap
from ..runtime import ranks
from ..runtime.errors import UserError
from ..weights.shards import reshard
from .parking import refuse_if_parked


class ModelHooks:
    """Hooks and methods on one sharded model. `load` reads its weights, if that is still to do."""

    def __init__(self, model: Any, class_name: str, load: Callable[[], None], save: Callable[[Any], None]) -> None:
        self._model, self._load, self._save = model, load, save
        self._held = 0
        self._device = next(model.parameters()).device_mesh.device_type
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
        device = self._device
        return args, {key: each.to(device) if torch.is_tensor(each) else each for key, each in kwargs.items()}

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

    def _save_pretrained(self, save_directory: Any, **options: Any) -> None:
        if unknown := options.keys() - {"is_main_process", "safe_serialization"}:
            raise UserError(
                f"save_pretrained() of a sharded model takes only the folder. Leave out {', '.join(sorted(unknown))}."
            )
        self._save(save_directory)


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
