"""Moving a model out of the device's memory, so that another can use it, and back."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..optim import unwrapped
from ..runtime import devices, ranks
from ..runtime.errors import UserError
from ..weights.shards import reshard

_PIECE = 64 << 20
_parked: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def offload(
    model: nn.Module, optimizer: torch.optim.Optimizer | None = None, *, to: str | os.PathLike[str] = "cpu"
) -> "Parked":
    """Park this rank's shards, gradients and optimizer state in host memory (`"cpu"`) or in a folder.

    The tensors keep their identity and lose their memory. Call `restore()` on the result, or use it in a
    `with` statement, before anything reads them.
    """
    return Parked(model, unwrapped(optimizer), None if to == "cpu" else Path(to))


def refuse_if_parked(model: nn.Module) -> None:
    if model in _parked:
        raise UserError("The model is offloaded. Call restore() on what offload() returned before using it.")


def discard(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
    """Free the memory for good, whoever else still refers to the model or the optimizer."""
    reshard(model)
    storages = _storages(model, optimizer)
    if optimizer is not None:
        optimizer.state.clear()
    model.zero_grad()
    model.to_empty(device="meta")
    for storage in storages:  # FSDP keeps views of its own
        storage.resize_(0)

    def guard(*_: Any) -> None:
        raise UserError("The model's trainer was closed, and its weights with it. Save the model before close().")

    model.register_forward_pre_hook(guard, prepend=True)
    model.register_state_dict_pre_hook(guard)


@contextmanager
def without_memory(model: nn.Module) -> Iterator[None]:
    """For shards that have no values yet, and so nothing to park."""
    storages = [(storage, storage.nbytes()) for storage in _storages(model, None)]
    for storage, _ in storages:
        storage.resize_(0)
    try:
        yield
    finally:
        for storage, size in storages:
            storage.resize_(size)


class Parked(AbstractContextManager["Parked"]):
    """A model whose memory is elsewhere."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer | None, folder: Path | None) -> None:
        refuse_if_parked(model)
        reshard(model)
        self._model = model
        self._storages = [(storage, storage.nbytes()) for storage in _storages(model, optimizer)]
        self._copies: list[Tensor] = []
        self._file: Path | None = None
        # Nothing is freed until every copy is made, so a full disk loses nothing.
        if folder is None:
            self._copies = [_bytes(storage).to("cpu", copy=True) for storage, _ in self._storages]
        else:
            self._write(folder)
        for storage, _ in self._storages:
            storage.resize_(0)
        devices.release_memory()

        def guard(*_: Any) -> None:  # reading a freed storage would crash the process
            refuse_if_parked(model)

        _parked.add(model)
        self._guards = [
            model.register_forward_pre_hook(guard, prepend=True),
            model.register_state_dict_pre_hook(guard),
            *([] if optimizer is None else [optimizer.register_step_pre_hook(guard)]),
        ]

    def _write(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            own = Path(tempfile.mkdtemp(prefix=f"rank-{ranks.rank()}-", dir=folder))
            self._remove = weakref.finalize(self, shutil.rmtree, own, ignore_errors=True)
            self._file = own / "storages.bin"
            with self._file.open("wb") as file:
                for storage, _ in self._storages:
                    for piece in _bytes(storage).split(_PIECE):
                        file.write(piece.cpu().clone().numpy().data)  # numpy would pin the storage's size
        except OSError as error:
            if self._file is not None:
                self._remove()
            raise UserError(f"Can't offload to {folder}: {error.strerror}. The model is as it was.") from None

    def restore(self) -> None:
        """Bring everything back. A second call does nothing."""
        if not self._guards:
            return
        if self._file is None:
            for (storage, size), copy in zip(self._storages, self._copies, strict=True):
                storage.resize_(size)
                _bytes(storage).copy_(copy)
        else:
            self._read(self._file)
            self._remove()
        for guard in self._guards:
            guard.remove()
        _parked.discard(self._model)
        self._guards, self._copies, self._storages = [], [], []

    def _read(self, path: Path) -> None:
        if not path.is_file() or path.stat().st_size != sum(size for _, size in self._storages):
            raise UserError(f"{path} held the offloaded model, and is missing or cut short.")
        with path.open("rb") as file:
            for storage, size in self._storages:
                storage.resize_(size)
                for piece in _bytes(storage).split(_PIECE):
                    buffer = torch.empty_like(piece, device="cpu")
                    file.readinto(buffer.numpy().data)
                    piece.copy_(buffer)

    def __exit__(self, *_: object) -> None:
        self.restore()


def _bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _plain(value: Any) -> Iterator[Tensor]:
    if hasattr(value, "__tensor_flatten__"):
        for name in value.__tensor_flatten__()[0]:
            yield from _plain(getattr(value, name))
    elif isinstance(value, Tensor):
        yield value


def _storages(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> list[torch.UntypedStorage]:
    held: list[Any] = [tensor for weight in model.parameters() for tensor in (weight, weight.grad)]
    if optimizer is not None:
        held += [value for state in optimizer.state.values() for value in state.values()]
    found = {}
    for tensor in (plain for value in held for plain in _plain(value)):
        storage = tensor.untyped_storage()
        if storage.nbytes() and storage.resizable():
            found[storage.device, storage.data_ptr()] = storage
    return list(found.values())
