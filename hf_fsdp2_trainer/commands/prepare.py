"""`hf-fsdp2 prepare`: download and tokenise with no GPU, so that training can start offline."""

from typing import TYPE_CHECKING, Any

from ..data.cache.preparation import Prepared, prepare_data
from ..data.cache.source_report import count
from ..models.build import load_config, load_processor, locate
from ..models.families import make_codec
from ..models.source import Source
from ..runtime import console

if TYPE_CHECKING:
    from ..recipe.loading import Recipe


def read_data(recipe: "Recipe", *, tolerant: bool = False) -> tuple[Source, Any, Prepared]:
    """The model's small files, its processor, and the data as training would have it."""
    training = recipe.training_values()
    source = locate(recipe.model)
    processor = load_processor(source, recipe.model)
    seed = training.get("data_seed")
    prepared = prepare_data(
        recipe.data,
        processor,
        codec=make_codec(load_config(source), processor, recipe.data),
        seed=training.get("seed", 42) if seed is None else seed,
        folder=recipe.folder,
        need_train=recipe.data.train is not None or recipe.data.eval is None,
        tolerant=tolerant,
    )
    return source, processor, prepared


def run(recipe: "Recipe") -> int:
    from ..weights.load import fetch_weights

    source, _, prepared = read_data(recipe)  # First: a fault in the data should not wait for the weights.
    prepared.check_lengths(recipe.data)
    for side, examples in (("Training", prepared.train), ("Evaluation", prepared.eval)):
        if examples is not None:
            console.say(f"{side}: {count(len(examples), 'example')}, {int(examples.lengths.sum()):,} tokens")
    for note in prepared.notes:
        console.say(note)
    fetch_weights(source)
    root = next(report.folder.parent for own in prepared.reports.values() for report in own)
    console.say(f"The model is in {source.folder}, and the tokens are in {root}.")
    console.say("Ready. Training needs no network now (HF_HUB_OFFLINE=1).")
    return 0
