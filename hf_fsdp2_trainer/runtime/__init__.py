"""Devices, ranks, signals and messages. Importing the package imports no torch."""

import logging


def _is_not_about_torchao(record: logging.LogRecord) -> bool:
    """transformers imports torchao wherever it is installed, and torch then warns of how torchao registers enums."""
    about = record.args[0] if isinstance(record.args, tuple) and record.args else None
    return not ("register_constant()" in str(record.msg) and getattr(about, "__module__", "").startswith("torchao."))


# Here, since every command and every worker process imports this package before it imports torch.
logging.getLogger("torch.utils._pytree").addFilter(_is_not_about_torchao)
