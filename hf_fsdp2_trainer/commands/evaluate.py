"""`hf-fsdp2 evaluate`: answer every row of `data.eval` with `model.name`, and score the answers."""

import json as json_format
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig

from ..data.cache.bad_rows import UndecodableRows, decoding_faults
from ..data.cache.store import StoredExamples
from ..data.chat.answers import without_reasoning
from ..data.chat.scoring import exact_match, relaxed_match
from ..data.types import MediaCodec, Prompt
from ..models.generation import answer, room_for, stop_at
from ..models.limits import check_prompts
from ..models.source import Source
from ..parallel.assembly import assemble, resolve_precision
from ..parallel.layout import Layout
from ..parallel.sharded_model import ShardedModel
from ..recipe.loading import Recipe
from ..runtime import cache_pytree, console, devices, ranks
from ..runtime.errors import Failure, UserError
from .prepare import read_inputs

_PROMPTS_PER_RANK = 16
_SECONDS_BETWEEN_REPORTS = 30


def run(recipe: Recipe, json: bool = False) -> int:
    if recipe.data.eval is None:
        raise UserError(f"{recipe.path}: there is nothing to evaluate on. Set data.eval.")
    training = recipe.training_values()
    device = devices.start("cpu" if training.get("use_cpu") else None, training.get("ddp_timeout", 1800))
    source, tokenizer, codec, prepared = read_inputs(
        recipe, training.get("seed", 42), training.get("data_seed"), need_train=False
    )
    for note in prepared.notes:
        console.say(note)
    assert prepared.eval is not None
    prompts = _decodable(_prompts(prepared.eval), codec, skip=recipe.data.on_bad_row == "skip")
    path = Path(training["output_dir"], "predictions.jsonl")
    ranks.on_main(lambda: _make_room(path))

    console.say(f"Answering {len(prompts):,} rows with {recipe.model.name}")
    sharded = _sharded(recipe, source, device)
    check_prompts(sharded.model, prompts)
    sharded.load()
    stop_at(sharded.model, tokenizer, prepared.stop_ids)
    with cache_pytree.sharded_run():
        answers = _answers(sharded, tokenizer, prompts, codec)
    lines = [_scored(prompt, text) for prompt, text in zip(prompts, answers, strict=True)]
    scores = {key: sum(line[key] for line in lines) / len(lines) for key in ("exact_match", "relaxed_accuracy")}
    console.say(
        f"Exact match {scores['exact_match']:.1%}, relaxed accuracy {scores['relaxed_accuracy']:.1%}, "
        f"on {len(lines):,} rows.",
        style="bold",
    )
    ranks.on_main(lambda: _write(path, lines))
    console.say(f"The answers are in {path}")
    if json and ranks.rank() == 0:
        summary = {"model": recipe.model.name, "examples": len(lines), **scores, "predictions": str(path)}
        print(json_format.dumps(summary))
    return 0


def _prompts(examples: StoredExamples) -> list[Prompt]:
    prompts = [prompt for index in range(len(examples)) if (prompt := examples.prompt(index)) is not None]
    if not prompts:
        raise UserError("data.eval has no row with a question and an answer. Plain text can't be scored.")
    if missing := len(examples) - len(prompts):
        console.warn(f"{missing:,} of {len(examples):,} rows have no question to answer, and are not scored.")
    return prompts


def _decodable(prompts: list[Prompt], codec: MediaCodec | None, *, skip: bool) -> list[Prompt]:
    """Decoding everything twice costs little beside generating, and finds damage before the weights load."""
    if codec is None:
        return prompts
    mine = range(ranks.rank(), len(prompts), ranks.world_size())
    found = ranks.gather(ranks.together(lambda: decoding_faults(codec, prompts, mine)))
    bad = UndecodableRows(len(prompts), skip=skip)
    bad.add({index: why for theirs in found for index, why in theirs.items()})
    return [prompt for index, prompt in enumerate(prompts) if index not in bad]


def _sharded(recipe: Recipe, source: Source, device: torch.device) -> ShardedModel:
    """`model.name` as it is. What the recipe would add or freeze for training has no bearing here."""
    sharding = resolve_precision(recipe.sharding, device)
    sharding = replace(
        sharding,
        # Both compute in bf16, and with no updates to make, fp32 shards would only take memory.
        precision="bf16" if sharding.precision == "mixed" else sharding.precision,
        activation_checkpointing="none",
        compile=False,
    )
    # Quantising needs an adapter. A new one adds zero.
    blank = LoraConfig(r=1) if sharding.quantize and source.adapter is None else None
    model = replace(recipe.model, freeze=[])
    return assemble(
        model, sharding, Layout.of(device, sharding.replicas), peft_config=blank, packed=True, source=source
    )


def _answers(sharded: ShardedModel, tokenizer: Any, prompts: list[Prompt], codec: MediaCodec | None) -> list[str]:
    place = sharded.layout.data_rank, sharded.layout.data_size
    room, size = room_for(prompts, tokenizer), _PROMPTS_PER_RANK * sharded.layout.data_size
    answers: list[str] = []
    reported = time.monotonic()
    for start in range(0, len(prompts), size):
        if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
            console.say(f"{start:,} of {len(prompts):,} answered")
            reported = time.monotonic()
        answers += answer(sharded.model, tokenizer, prompts[start : start + size], codec, room, *place)
    return answers


def _scored(prompt: Prompt, text: str) -> dict[str, Any]:
    final = without_reasoning(text, prompt.openers)
    return {
        "where": prompt.where,
        "question": prompt.question,
        "prediction": text.strip(),
        "references": list(prompt.references),
        "exact_match": exact_match(final, prompt.references),
        "relaxed_accuracy": relaxed_match(final, prompt.references),
    }


def _make_room(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path.parent, buffering=0) as file:
            file.write(b"\n")  # A full disk still takes an empty file.
    except OSError as error:
        raise UserError(f"training.output_dir: {path} can't be written ({error.strerror}).") from None


def _write(path: Path, lines: list[dict[str, Any]]) -> None:
    text = "".join(json_format.dumps(line) + "\n" for line in lines)
    try:
        path.with_suffix(".new").write_text(text)
        path.with_suffix(".new").replace(path)
    except OSError as error:
        with suppress(OSError):
            path.with_suffix(".new").unlink()
        console.say(text)
        raise Failure(
            f"{path} can't be written: {error.strerror}. Its lines are printed above, and an earlier file is kept."
        ) from None
