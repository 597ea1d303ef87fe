"""The `early_stopping` section of a recipe."""

from typing import Annotated

from pydantic import Field
from pydantic.dataclasses import dataclass

from .constraints import STRICT_KEYS, Count


@dataclass(config=STRICT_KEYS)
class EarlyStoppingConfig:
    """End the run once `training.metric_for_best_model` has stopped improving."""

    patience: Count = 3
    """Evaluations in a row with no improvement."""
    threshold: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0
    """An improvement must beat the best value so far by more than this."""
