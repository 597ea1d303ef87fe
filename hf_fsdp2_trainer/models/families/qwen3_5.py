"""Qwen3.5: the images and videos of Qwen3-VL, with features from the end of the tower alone."""

from .base import Family
from .qwen3_vl import Qwen3VL


class Qwen35(Qwen3VL):
    needs_processor = False
    select = Family.select
