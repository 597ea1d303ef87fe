"""Greedy answers from a sharded model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ..data.chat.answers import visible_text
from ..data.types import BadRow, MediaCodec, Prompt
from ..runtime import console, ranks
from ..runtime.errors import UserError
from .limits import position_limit
from .names import adapters_of, unwrap

# Every token gathers every block, so text prompts share their passes.
_BATCH_SIZE = 16
_BATCH_TOKENS = 16384
_LEAST_REASONING, _MOST_REASONING = 1024, 8192


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """No dropout and no gradients, and afterwards each module is in the mode that it was in."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def answer(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Prompt],
    codec: MediaCodec | None,
    max_new_tokens: int,
    data_rank: int,
    data_size: int,
) -> list[str]:
    """The answers, in order, on every rank. The ranks share the work. An answer ends where the model's positions do."""
    limit = position_limit(model)
    # A rank that has finished goes on with the others, so prompts that run at one time must have the same room.
    by_room: dict[int, list[int]] = {}
    for index, prompt in enumerate(prompts):
        room = max_new_tokens if limit is None else min(max_new_tokens, limit - len(prompt.input_ids))
        by_room.setdefault(room, []).append(index)
    size = 1 if codec is not None else _BATCH_TOKENS // max((len(p.input_ids) for p in prompts), default=1)
    per_round = max(1, min(size, _BATCH_SIZE)) * data_size
    answers: dict[int, str] = {}
    with evaluating(model):
        for room, indices in by_room.items():
            for start in range(0, len(indices), per_round):
                mine = indices[start + data_rank : start + per_round : data_size]
                batch = [prompts[index] for index in mine or [indices[start]]]  # an idle rank must still take part
                texts = _generate(model, tokenizer, batch, codec, room if mine else 1)
                answers.update(zip(mine, texts, strict=False))
    everyone = {index: text for theirs in ranks.gather(answers) for index, text in theirs.items()}
    return [everyone[index] for index in range(len(prompts))]


def room_for(prompts: Sequence[Prompt], tokenizer: Any) -> int:
    """New tokens to allow: twice the longest reference answer, a few more, and room for any reasoning."""
    references = [text for prompt in prompts for text in prompt.references]
    longest = max((len(tokenizer.encode(text, add_special_tokens=False)) for text in references), default=0)
    thoughts = [prompt.reasoning_tokens for prompt in prompts if prompt.reasoning_tokens is not None]
    reasoning = min(max(2 * max(thoughts), _LEAST_REASONING), _MOST_REASONING) if thoughts else 0
    return min(2 * longest + 8, 1024) + reasoning


def stop_at(model: Any, tokenizer: Any, stop_ids: Sequence[int]) -> None:
    """A base model does not know the tokens with which a chat template ends a turn."""
    config = getattr(unwrap(model), "generation_config", None)
    if config is None:
        return
    known = _end_ids(config)
    if missing := [number for number in stop_ids if number not in known]:
        config.eos_token_id = [*known, *missing]
        names = ", ".join(tokenizer.convert_ids_to_tokens(missing))
        console.say(f"Added {names} to the model's stop tokens, as the chat template ends a turn that way.")
        if adapters_of(model):
            console.say(
                "A merged model has them. PEFT loads an adapter with its base model's stop tokens, so there, pass "
                f"eos_token_id={config.eos_token_id} to generate()."
            )


def _end_ids(generation_config: Any) -> list[int]:
    ids = generation_config.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def _generate(
    model: Any, tokenizer: Any, batch: list[Prompt], codec: MediaCodec | None, max_new_tokens: int
) -> list[str]:
    ends = {tokenizer.eos_token_id, *_end_ids(model.generation_config)} - {None}
    inputs = ranks.together(lambda: _inputs(batch, codec, min(ends, default=0)))
    device = next(weight for weight in model.parameters() if weight.ndim).device_mesh.device_type
    output = model.generate(
        **{key: value.to(device) if isinstance(value, torch.Tensor) else value for key, value in inputs.items()},
        max_new_tokens=max_new_tokens,
        max_length=None,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        temperature=1.0,
        top_p=1.0,
        top_k=50,  # the three defaults keep a model's sampling settings from drawing a warning
        use_cache=True,
        eos_token_id=sorted(ends) or None,
        pad_token_id=min(ends, default=0),
    )
    texts = []
    for prompt, row in zip(batch, output[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
        end = next((place for place, token in enumerate(row) if token in ends), len(row))
        texts.append(visible_text(tokenizer, row[:end], prompt.openers))
    return texts


def _inputs(batch: list[Prompt], codec: MediaCodec | None, filler: int) -> dict[str, Any]:
    longest = max(len(prompt.input_ids) for prompt in batch)
    input_ids = torch.full((len(batch), longest), filler)
    attention_mask = torch.zeros_like(input_ids)
    for row, prompt in enumerate(batch):
        input_ids[row, -len(prompt.input_ids) :] = torch.tensor(prompt.input_ids)
        attention_mask[row, -len(prompt.input_ids) :] = 1
    inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
    if codec is None:
        return inputs
    try:
        return inputs | codec.collate([codec.decode(batch[0].input_ids, batch[0].media)], packed=False)
    except BadRow as error:
        raise UserError(f"{batch[0].where}: {error}") from None
