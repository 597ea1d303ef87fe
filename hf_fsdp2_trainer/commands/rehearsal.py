"""Training's own checks, with no GPU and no weights, so that `inspect` and `prepare` refuse what it would."""

import math
import os
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from .. import optim
from ..data.cache.bad_rows import UndecodableRows, decoding_faults
from ..data.cache.preparation import Prepared
from ..data.cache.store import StoredExamples
from ..data.cache.workers import cores
from ..data.read.values import count
from ..data.types import MediaCodec
from ..models.build import load_config, load_processor
from ..models.limits import check_examples
from ..models.source import Source
from ..parallel.assembly import assemble
from ..planning.fakes import fake_cluster
from ..recipe.loading import Recipe
from ..runtime import console
from ..runtime.errors import Failure
from ..step.attention import check_splittable
from ..trainer import arguments, optimizer_setup, preflight
from ..trainer.best_model import check_early_stopping
from ..trainer.measures import Measures
from ..trainer.reference_model import find_reference

_DECODED_AT_ONCE = 16


class _DevicelessArguments(TrainingArguments):
    """The real ones would claim a GPU, and join a launcher's process group."""

    device: Any = torch.device("cpu")
    n_gpu: Any = 0
    world_size: Any = property(lambda _: int(os.environ.get("WORLD_SIZE", 1)))


def checked_arguments(recipe: Recipe) -> TrainingArguments:
    """What depends on the machine is left to training, which may run on another."""
    args = recipe.arguments_as(_DevicelessArguments, recipe.training_values() | {"tf32": None})
    arguments.check(args, packed=True)
    check_early_stopping(recipe.early_stopping, args, recipe.data)
    optim.check(args, stochastic=recipe.sharding.precision == "bf16")
    return args


def check_model_and_data(
    recipe: Recipe, args: TrainingArguments, source: Source, codec: MediaCodec | None, prepared: Prepared
) -> Source | None:
    """Returns `objective.reference`."""
    preflight.check_config(load_config(source), recipe.data)
    reference = None
    if recipe.objective.reference:
        processor = load_processor(source, recipe.model)
        reference = find_reference(recipe.objective, recipe.model, load_config(source), processor)
    prepared.check_lengths(recipe.data.for_group(recipe.sharding.group_size, recipe.objective.sequences))
    preflight.check_data(recipe.data, args, prepared.train, list(prepared.eval_sets.values()))
    Measures(recipe.data, prepared.eval_sets).check_best_metric(args)
    if (model := _without_weights(recipe, source)) is not None:
        optimizer_setup.check_rates(recipe.model.learning_rates, model, own_optimizer=False)
        if recipe.sharding.group_size > 1:
            check_splittable(model, recipe.sharding.group_key)
        for examples, generations in ((prepared.train, 0), (prepared.eval, recipe.data.eval_generations)):
            if examples:
                check_examples(model, examples, generations)
    for examples in (prepared.train, prepared.eval):
        if codec is not None and examples:
            _check_media(examples, codec, skip=recipe.data.on_bad_row == "skip")
    return reference


def _check_media(examples: StoredExamples, codec: MediaCodec, *, skip: bool) -> None:
    """A file with a sound header can still be damaged. Training finds that only at the step that decodes it."""
    indices: Any = examples.patches.nonzero()[0].tolist()
    if not indices:
        return
    console.say(f"Decoding the images and videos of {count(len(indices), 'example')}")
    bad = UndecodableRows(len(examples), skip=skip)
    workers = min(cores(), len(indices) // _DECODED_AT_ONCE)
    decode = partial(decoding_faults, codec, examples)
    for found in DataLoader(indices, _DECODED_AT_ONCE, collate_fn=decode, num_workers=workers if workers > 1 else 0):
        bad.add(found)


def _without_weights(recipe: Recipe, source: Source) -> nn.Module | None:
    """The model as training assembles it, on fake tensors."""
    sharding, peft_config = replace(recipe.sharding, compile=False), recipe.peft_config()
    # A size that the model does not take is answered with those that would do on a node of 8.
    group = math.lcm(sharding.group_size, sharding.expert_parallel)
    shards = math.lcm(group, 8) if group > 1 else 1
    with fake_cluster(sharding.replicas * shards, sharding, shards) as layout:
        try:
            built = assemble(recipe.model, sharding, layout, peft_config=peft_config, packed=True, source=source)
        except Failure:
            raise
        except Exception as error:  # A model's constructor may need values. That says nothing about training.
            console.warn(f"the model can't be built without its weights, so it is not checked: {error}")
            return None
    if built.source and built.source.vocabulary:
        console.say(f"Tokens: {built.source.vocabulary}.")
    return built.model
