"""What `hf-fsdp2 check` goes by when it is given overrides alone, or nothing."""

from collections.abc import Sequence
from pathlib import Path

from . import yaml_file
from .loading import Recipe, recipe_from

NO_MODEL = "no model"


def without_file(overrides: Sequence[str]) -> Recipe:
    values = {"model": {"name": NO_MODEL}, "data": {"train": "no data"}, "training": {"output_dir": "."}}
    yaml_file.override(values, overrides)
    return recipe_from(values, Path("the command line"))
