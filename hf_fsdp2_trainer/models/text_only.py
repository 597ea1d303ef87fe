"""A multimodal model that is given only text. Its towers never run, so they are saved as they were read."""

import copy
from typing import Any

from torch import nn

from .parts import PROJECTORS, TOWERS, parts_of


def outside_towers(peft_config: Any) -> Any:
    """A name such as `q_proj` would also match in a tower, where an adapter could learn nothing."""
    if getattr(peft_config, "exclude_modules", ()) is not None:
        return peft_config
    peft_config = copy.copy(peft_config)
    peft_config.exclude_modules = rf"(.*\.)?({'|'.join(sorted(TOWERS | PROJECTORS))})(\..*)?"
    return peft_config


def freeze_towers(model: nn.Module) -> None:
    for name, part in parts_of(model).items():
        if part in ("vision", "projector"):
            model.get_parameter(name).requires_grad_(False)
