"""The `objective` section of a recipe."""

from dataclasses import fields
from typing import Any, Literal

from pydantic.dataclasses import dataclass

from ..runtime.errors import UserError
from .constraints import STRICT_KEYS, PathText, Positive, PositiveOrZero
from .data_config import DataConfig

# The keys that each objective uses, and what None stands for.
_KEYS: dict[str, dict[str, float | None]] = {
    "sft": {},
    "dpo": {"beta": 0.1, "loss": None, "sft_weight": None, "reference": None},
    "simpo": {"beta": 2.0, "margin": 0.5, "sft_weight": None},
    "orpo": {"beta": 0.1},
}


@dataclass(config=STRICT_KEYS)
class ObjectiveConfig:
    """What training minimises. All but `sft` learn from pairs of a chosen and a rejected answer."""

    name: Literal["sft", "dpo", "simpo", "orpo"] = "sft"
    beta: Positive | None = None
    """None is 0.1 for `dpo` and `orpo`, and 2 for `simpo`."""
    loss: Literal["sigmoid", "hinge", "ipo"] = "sigmoid"
    """For `dpo`."""
    sft_weight: PositiveOrZero = 0
    """For `dpo` and `simpo`: adds this times the mean loss over the step's chosen tokens."""
    margin: PositiveOrZero | None = None
    """For `simpo`: by how much the chosen answer's reward should lead. None is 0.5."""
    reference: PathText | None = None
    """For `dpo`: another model's Hub id or folder. None is the model as the run starts."""

    def __post_init__(self) -> None:
        used = _KEYS[self.name]
        for key in fields(self)[1:]:
            if getattr(self, key.name) is None:
                setattr(self, key.name, used.get(key.name))
            elif key.name not in used and getattr(self, key.name) != key.default:
                users = " or ".join(name for name, keys in _KEYS.items() if key.name in keys)
                raise ValueError(f"{self.name} does not use {key.name}. Remove it, or set objective.name to {users}.")

    @classmethod
    def of(cls, value: "ObjectiveConfig | str | None") -> "ObjectiveConfig":
        name: Any = value or "sft"
        return value if isinstance(value, ObjectiveConfig) else cls(name)

    @property
    def pairs(self) -> bool:
        """Whether an example is a pair of answers."""
        return self.name != "sft"

    @property
    def sequences(self) -> int:
        """In one example. `data.max_length` bounds each."""
        return 2 if self.pairs else 1

    def check(self, data: DataConfig | None) -> None:
        if self.pairs and data is None:
            raise UserError(f"objective={self.name} reads raw rows, and packs them. Pass data=DataConfig() as well.")
        if self.name == "dpo" and data is not None and data.streaming:
            raise UserError(
                "data.streaming can't be used with dpo, whose reference scores all pairs before the first step.\n"
                "Set it to false, or use simpo or orpo, which need no reference."
            )
        if self.pairs and data is not None and data.train_on == "all":
            raise UserError(f"data.train_on=all can't be used with {self.name}, which scores only the last answer.")
