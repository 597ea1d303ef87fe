"""What the packed path refuses from its settings and examples alone. `inspect` and `prepare` ask the same."""

from collections.abc import Sequence

from transformers import PreTrainedConfig, TrainingArguments

from ..data.batch.schedule import batch_size_of
from ..data.cache.store import StoredExamples
from ..models.overrides import warn_of_untrained_positions
from ..recipe.data_config import DataConfig
from ..runtime.errors import UserError


def check_config(config: PreTrainedConfig, data: DataConfig) -> None:
    warn_of_untrained_positions(config, data.max_length)


def check_data(
    config: DataConfig, args: TrainingArguments, train: StoredExamples | None, evals: Sequence[StoredExamples]
) -> None:
    if not evals and (config.eval_generations or args.eval_strategy != "no" or args.eval_on_start):
        raise UserError(
            "An evaluation is asked for (data.eval_generations, training.eval_strategy or "
            "training.eval_on_start), but there is nothing to evaluate on. Set data.eval."
        )
    if args.save_strategy == "best" and args.metric_for_best_model is None:
        raise UserError("training.save_strategy=best needs a metric. Set training.metric_for_best_model=loss.")
    if config.eval_generations and not any(examples.first_prompts(1) for examples in evals):
        raise UserError("data.eval_generations needs rows with a prompt and an answer, and data.eval has none.")
    if train is not None and config.streaming:
        if args.max_steps <= 0:
            raise UserError(
                "data.streaming needs training.max_steps: a stream's length is not known, so there are no epochs to "
                "count.\nSet it to the number of steps to train for."
            )
    elif train is not None and args.dataloader_drop_last and len(train) < (size := batch_size_of(config, train)):
        raise UserError(
            f"training.dataloader_drop_last leaves no step: there are {len(train)} examples and "
            f"{size} in a batch. Lower data.batch_size."
        )
