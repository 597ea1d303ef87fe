"""`hf-fsdp2 export`: a checkpoint or an adapter to a Hugging Face folder, on one CPU process."""

from pathlib import Path

import torch

from ..checkpoint.convert import export_folder
from ..runtime.console import say
from ..runtime.errors import UserError

_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
    **dict.fromkeys(("float32", "fp32"), torch.float32),
}


def run(source: str | Path, out: str | Path, merge: bool = False, dtype: str | None = None) -> int:
    if dtype is not None and dtype not in _DTYPES:
        raise UserError(f"--dtype: {dtype} is not one of {', '.join(_DTYPES)}.")
    what = export_folder(Path(source).expanduser(), Path(out).expanduser(), merge=merge, dtype=_DTYPES.get(dtype or ""))
    say(f"The {what} is in {out}.")
    return 0
