"""What the packed path's evaluations will log, known before the first one."""

from collections.abc import Mapping

from transformers import TrainingArguments

from ..data.cache.store import StoredExamples
from ..data.chat.answer_metrics import AnswerMetrics, means
from ..data.types import Prompt
from ..recipe.data_config import DataConfig
from ..runtime import ranks
from ..runtime.errors import UserError
from .best_model import best_metric_key

_OF_PAIRS = tuple(f"rewards/{name}" for name in ("accuracies", "margins", "chosen", "rejected"))
_OF_PAIRS += ("logps/chosen", "logps/rejected")


class Measures:
    """Collective. A user's metric runs on rank 0 alone, so all ranks get one value even if it is random."""

    def __init__(self, config: DataConfig, sets: Mapping[str, StoredExamples]) -> None:
        self._config, self._sets = config, sets
        self._metrics = ranks.together(lambda: AnswerMetrics(config.metrics))
        self.measured_on = ranks.on_main(self._rehearse)
        """For each logged name, a text that changes when its data does."""

    def _rehearse(self) -> dict[str, str]:
        config = self._config
        found: dict[str, str] = {}
        for tag, examples in self._sets.items():
            own = dict.fromkeys(("loss", *_OF_PAIRS * examples.are_pairs), examples.fingerprint)
            if prompts := examples.first_prompts(config.eval_generations):
                asked = f"{examples.fingerprint} {len(prompts)} {config.eval_turns}"
                own |= dict.fromkeys(self._metrics.rehearse(prompts), asked)
            found |= {f"eval_{tag}_{name}" if tag else f"eval_{name}": value for name, value in own.items()}
        return found

    def check_best_metric(self, args: TrainingArguments) -> None:
        key = best_metric_key(args)
        # In Python, `evaluate` may be handed more sets than the trainer was.
        if key is None or key in self.measured_on or (key.endswith("loss") and self._config.eval is None):
            return
        how = f"Use one of: {', '.join(self.measured_on)}." if self.measured_on else "Set data.eval."
        raise UserError(
            f"training.metric_for_best_model={args.metric_for_best_model} is never measured. {how}\n"
            "A score of answers needs data.metrics and data.eval_generations, and rows that it applies to."
        )

    def score(self, prompts: list[Prompt], texts: list[str]) -> dict[str, float]:
        def work() -> dict[str, float]:
            scores = [self._metrics.score(*pair) for pair in zip(prompts, texts, strict=True)]
            return means(scores, self._metrics.that_apply_to(prompts))

        return ranks.on_main(work) if self._metrics.names else {}
