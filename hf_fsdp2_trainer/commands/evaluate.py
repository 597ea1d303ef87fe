"""`hf-fsdp2 evaluate`: answer every row of `data.eval` with `model.name`, and score the answers."""

import json as json_format
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..data.cache.bad_rows import UndecodableRows, decoding_faults
from ..data.cache.preparation import Prepared
from ..data.chat.answer_metrics import AnswerMetrics
from ..data.types import MediaCodec, Prompt
from ..models.generation import answer, room_for, stop_at
from ..models.limits import check_prompts
from ..parallel.inference import assemble_for_inference
from ..parallel.layout import Layout
from ..parallel.sharded_model import ShardedModel
from ..recipe.loading import Recipe
from ..reporting import predictions_file
from ..reporting.scored_answers import ALWAYS, Answered, score_and_keep
from ..runtime import cache_pytree, console, devices, ranks
from ..runtime.errors import UserError
from .prepare import read_inputs

_PROMPTS_PER_RANK = 16
_SECONDS_BETWEEN_REPORTS = 30


def run(recipe: Recipe, json: bool = False) -> int:
    if recipe.data.eval is None:
        raise UserError(f"{recipe.path}: there is nothing to evaluate on. Set data.eval.")
    training = recipe.training_values()
    device = devices.start("cpu" if training.get("use_cpu") else None, training.get("ddp_timeout", 1800))
    metrics = ranks.together(lambda: AnswerMetrics([*ALWAYS, *recipe.data.metrics]))
    source, tokenizer, codec, prepared = read_inputs(
        recipe, training.get("seed", 42), training.get("data_seed"), need_train=False
    )
    for note in prepared.notes:
        console.say(note)
    prepared.warn_of_dropped_calls()
    skip = recipe.data.on_bad_row == "skip"
    asked = [(tag, prompt) for tag, own in _prompts(prepared).items() for prompt in _decodable(own, codec, skip=skip)]
    prompts, folder = [prompt for _, prompt in asked], Path(training["output_dir"])
    ranks.on_main(lambda: metrics.rehearse(prompts))
    ranks.on_main(lambda: predictions_file.check_room(folder))

    console.say(f"Answering {len(prompts):,} prompts with {recipe.model.name}")
    sharding = replace(recipe.sharding, context_parallel=1)  # a prompt is not cut
    sharded = assemble_for_inference(recipe.model, source, sharding, Layout.of(device, sharding))
    check_prompts(sharded.model, prompts)
    sharded.load()
    stop_at(sharded.model, tokenizer, prepared.stop_ids)
    with cache_pytree.sharded_run():
        # Set by set, so that one's long answers give another's no more room.
        sets = [[prompt for its, prompt in asked if its == tag] for tag in prepared.eval_sets]
        texts = [text for own in sets for text in _answers(sharded, tokenizer, own, codec)]
    answers = [Answered(tag, prompt, text) for (tag, prompt), text in zip(asked, texts, strict=True)]
    summary = ranks.on_main(lambda: score_and_keep(answers, metrics, recipe.model.name, folder))
    if json and ranks.rank() == 0:
        print(json_format.dumps(summary))
    return 0


def _prompts(prepared: Prepared) -> dict[str, list[Prompt]]:
    """By tag."""
    rows = {tag: list(map(examples.prompts, range(len(examples)))) for tag, examples in prepared.eval_sets.items()}
    every = [row for own in rows.values() for row in own]
    if not any(every):
        raise UserError("data.eval has no row with a question and an answer. Plain text can't be scored.")
    if missing := every.count([]):
        console.warn(f"{missing:,} of {len(every):,} rows have no question to answer, and are not scored.")
    return {tag: [prompt for row in own for prompt in row] for tag, own in rows.items() if any(own)}


def _decodable(prompts: list[Prompt], codec: MediaCodec | None, *, skip: bool) -> list[Prompt]:
    """Decoding everything twice costs little beside generating, and finds damage before the weights load."""
    if codec is None:
        return prompts
    mine = range(ranks.rank(), len(prompts), ranks.world_size())
    found = ranks.gather(ranks.together(lambda: decoding_faults(codec, prompts, mine)))
    bad = UndecodableRows(len(prompts), skip=skip)
    bad.add({index: why for theirs in found for index, why in theirs.items()})
    return [prompt for index, prompt in enumerate(prompts) if index not in bad]


def _answers(sharded: ShardedModel, tokenizer: Any, prompts: list[Prompt], codec: MediaCodec | None) -> list[str]:
    place = sharded.layout.prompt_rank, sharded.layout.prompt_size
    room, size = room_for(prompts, tokenizer), _PROMPTS_PER_RANK * sharded.layout.prompt_size
    answers: list[str] = []
    reported = time.monotonic()
    for start in range(0, len(prompts), size):
        if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
            console.say(f"{start:,} of {len(prompts):,} answered")
            reported = time.monotonic()
        answers += answer(sharded.model, tokenizer, prompts[start : start + size], codec, room, *place)
    return answers
