"""What the config classes share."""

import os
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field

STRICT_KEYS = ConfigDict(extra="forbid")


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


_PATH_AS_TEXT = BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)
Count = Annotated[int, Field(gt=0), BeforeValidator(_not_a_switch)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(_not_a_switch)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_a_switch)]
PositiveOrZero = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_a_switch)]
PathText = Annotated[str, Field(min_length=1), _PATH_AS_TEXT]
