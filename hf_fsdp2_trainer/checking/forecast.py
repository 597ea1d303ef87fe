"""What `plan` says of this cluster. It runs in a process of its own, since a rank can't join a fake group as well."""

import json
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from ..models.build import load_config
from ..models.source import locate, source_at_hand
from ..planning.job import Job, bundled_source
from ..planning.planner import Plan
from ..planning.trace import trace
from ..recipe.loading import Recipe
from ..recipe.model_config import ModelConfig
from ..runtime import ranks
from ..runtime.errors import Failure
from .miniature import with_few_blocks

_BLOCKS = 3
"""A first, a middle and a last one."""


@dataclass(frozen=True)
class Forecast:
    """Bytes. Those of memory are for one rank."""

    peak: int
    reserve: int
    node: int
    """Of host memory."""
    checkpoint: int
    result: int
    few_blocks_peak: int
    few_blocks_flops: float


def _folder_at_hand(model: ModelConfig) -> Path | None:
    if (adapter := Path(model.name, "adapter_config.json").expanduser()).is_file():
        base = json.loads(adapter.read_text())
        return adapter.parent if source_at_hand(base.get("base_model_name_or_path"), base.get("revision")) else None
    source = source_at_hand(os.path.expanduser(model.name), model.revision) or bundled_source(model)
    return source.folder if source else None


def job_at_hand(recipe: Recipe) -> Job | None:
    """None if rank 0 would have to download the model's config. Collective."""
    model = replace(recipe.model, tokenizer=None, add_tokens=[])
    if (folder := ranks.on_main(lambda: _folder_at_hand(model))) is None:
        return None
    source = locate(replace(model, name=str(folder), revision=None))
    objective = replace(recipe.objective, reference=None)
    return Job(**vars(replace(recipe, objective=objective)), source=source, config=load_config(source))


def few_blocks(job: Job) -> Job:
    return replace(job, config=with_few_blocks(job.config, _BLOCKS))


def _forecast(recipe: Recipe, gpu: bool) -> Forecast:
    job = job_at_hand(recipe)
    assert job is not None
    whole, few = (Plan(each, trace(each, gpu=gpu)) for each in (job, few_blocks(job)))
    saves = job.value("training.save_strategy") != "no"
    width = 4 if job.has_adapters else getattr(job.config.dtype, "itemsize", 4)
    return Forecast(
        whole.peak_bytes,
        whole.reserve_bytes,
        whole.node_bytes,
        whole.trace.checkpoint_bytes * saves,
        whole.trace.trainable_parameters * width,
        few.peak_bytes,
        6.0 * few.trace.parameters * few.trace.tokens,
    )


def forecast(recipe: Recipe, *, gpu: bool) -> Forecast | str:
    """Or why there is none."""
    environment = {key: value for key, value in os.environ.items() if key not in ("RANK", "WORLD_SIZE", "LOCAL_RANK")}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command, question = [sys.executable, "-m", __name__], pickle.dumps((recipe, gpu))
    done = subprocess.run(command, input=question, env=environment, capture_output=True)
    if done.returncode:
        return done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"exit code {done.returncode}"
    answer = pickle.loads(done.stdout)
    return answer if isinstance(answer, str) else Forecast(**answer)


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb") as out:
        os.dup2(2, 1)  # a model's own code may print
        try:
            pickle.dump(vars(_forecast(*pickle.load(sys.stdin.buffer))), out)
        except Failure as failure:
            pickle.dump(str(failure), out)
