"""Whether this machine can build the kernels that `torch.compile` writes."""

import functools
import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import torch


@functools.cache
def why_no_compiler(device: torch.device) -> str | None:
    """What `torch.compile` lacks on this machine for `device`, or None if a compiler is found."""
    if os.environ.get("TORCH_COMPILE_DISABLE") == "1" or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return "torch.compile is disabled in the environment"
    if device.type == "cpu":
        return _missing("C++", "CXX", ["clang++" if sys.platform == "darwin" else "g++"])
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 0):
        return "this GPU is too old for Triton"
    return _missing("C", "CC", ["gcc", "clang"])  # Triton builds its launcher as a Python extension


def _missing(language: str, variable: str, usual: list[str]) -> str | None:
    names = os.environ.get(variable, "").split()[:1] or usual
    if not any(map(shutil.which, names)):
        return f"no {language} compiler was found ({' or '.join(names)})"
    # Debian's default scheme points to /usr/local, where its headers are not.
    folders = (sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY") or "")
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        return "Python's headers are not installed (python3-dev)"
    return None
