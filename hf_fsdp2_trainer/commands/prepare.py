"""`hf-fsdp2 prepare`: download and tokenise with no GPU, so that training can start offline."""

from typing import Any

from ..data.cache.preparation import Prepared, prepare_data
from ..data.read.values import count
from ..data.stream.stream import stream_lines
from ..data.types import MediaCodec, tokenizer_of
from ..models.build import load_config, load_processor
from ..models.families import make_codec
from ..models.source import Source, locate
from ..recipe.loading import Recipe
from ..runtime import console
from ..weights.pretrained import fetch_weights
from .rehearsal import check_model_and_data, checked_arguments


def read_inputs(
    recipe: Recipe, seed: int, data_seed: int | None, *, need_train: bool = True, tolerant: bool = False
) -> tuple[Source, Any, MediaCodec | None, Prepared]:
    """The model's small files, its tokenizer and codec, and the data as training would have it."""
    source = locate(recipe.model)
    processor = load_processor(source, recipe.model)
    codec = make_codec(load_config(source), processor, recipe.data)
    seed = seed if data_seed is None else data_seed
    prepared = prepare_data(
        recipe.data,
        processor,
        codec=codec,
        seed=seed,
        need_train=need_train,
        tolerant=tolerant,
        pairs=recipe.objective.pairs,
    )
    return source, tokenizer_of(processor), codec, prepared


def run(recipe: Recipe) -> int:
    args = checked_arguments(recipe)
    # First: a fault in the data should not wait for the weights.
    source, _, codec, prepared = read_inputs(recipe, args.seed, args.data_seed)
    reference = check_model_and_data(recipe, args, source, codec, prepared)
    for side, examples in (("Training", prepared.train), ("Evaluation", prepared.eval)):
        if examples is not None:
            console.say(f"{side}: {count(len(examples), 'example')}, {int(examples.lengths.sum()):,} tokens")
    for note in (*(stream_lines(recipe.data, prepared) if recipe.data.streaming else ()), *prepared.notes):
        console.say(note)
    prepared.warn_of_dropped_calls()
    for model in filter(None, (source, reference)):
        fetch_weights(model)
    root = next(report.folder.parent for own in prepared.reports.values() for report in own)
    console.say(f"The model is in {source.folder}, and the tokens are in {root}.")
    if recipe.data.streaming:
        console.say("Ready. With data.streaming, training still needs the network for any data that is not local.")
    else:
        console.say("Ready. Training needs no network now (HF_HUB_OFFLINE=1).")
    return 0
