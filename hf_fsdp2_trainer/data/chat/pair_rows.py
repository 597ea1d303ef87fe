"""A row of preference data to two conversations that differ only in their last answer."""

from collections.abc import Mapping
from typing import Any

from ..read.columns import FORMATS, Row, UnskippableRow, listed
from ..read.pair_columns import SIDES, answer_columns, columns_for, unfolded
from ..read.values import fields_of, is_blank, key_of, shared_length
from ..types import BadRow
from .conversation import Conversation
from .formats import read_row

_ONE_ANSWER = ("completion", "output", "text", *FORMATS["tokenised"])
_REPLACED = (*SIDES, "messages", "conversations")


def rows_of_pair(raw: Any, columns: Mapping[str, str]) -> list[Row]:
    """The prompt with the chosen answer, and with the rejected one, as supervised rows."""
    if key := next((key for key in _ONE_ANSWER if key in columns), None):
        raise UnskippableRow(
            f"data.columns.{key} is for supervised fine-tuning. Remove it, and name the answers of a pair with "
            "data.columns.chosen and data.columns.rejected."
        )
    fields = unfolded(fields_of(raw, "the row"), columns)
    keys = {*fields, *map(key_of, raw)}
    rows = []
    for answer in answer_columns(keys, columns) or SIDES:
        if answer not in keys:
            raise BadRow(
                f'the row has no "{answer}", so it is not a pair; its columns are {listed(raw)}. Name the answers '
                "with data.columns.chosen and data.columns.rejected, or set objective.name=sft to learn one answer."
            )
        if is_blank(value := fields.get(answer)) or (isinstance(value, str) and value.isspace()):
            raise BadRow(f'"{answer}" is empty.')
        if (own := columns_for(answer, fields, columns)) is None:
            raise BadRow(
                f'the row has no prompt, and "{answer}" is not a whole chat; its columns are {listed(raw)}. '
                "Name the prompt with data.columns.prompt."
            )
        rows.append(Row(raw, {key: name for key, name in columns.items() if key not in _REPLACED} | own))
    return rows


def read_pair(rows: list[Row], *, system: str | None, sees: bool) -> list[Conversation]:
    """Each has `answers_from` at the first turn in which they differ."""
    chats = [chat for row in rows if isinstance(chat := read_row(row, system=system, sees=sees), Conversation)]
    chosen, rejected = (chat.turns for chat in chats)
    if chosen == rejected:
        raise BadRow("the chosen and the rejected answer are equal.")
    start = shared_length(chosen, rejected)
    if all(turn.role == "system" for turn in chosen[:start]):
        raise BadRow(f"the chosen and the rejected chat have no common prompt: they differ in turn {start + 1}.")
    for side, chat in zip(SIDES, chats, strict=True):
        answer = chat.turns[start:]
        if not answer:
            raise BadRow(f"the {side} chat ends before the other one, with no answer of its own.")
        if answer[0].role != "assistant" or any(turn.role not in ("assistant", "tool") for turn in answer):
            raise BadRow(
                f"the chosen and the rejected chat have no common prompt: they differ in turn {start + 1}, before "
                "the last answer. End both with the first answer that differs."
            )
        if Conversation(answer).attachments:
            raise BadRow(f"the {side} answer has an image or a video. Only the prompt can.")
        if len(chat.references) > 1:
            raise BadRow(f"the row lists {len(chat.references)} {side} answers. Give each pair a row of its own.")
        chat.answers_from = start
    if chosen[start - 1].role == "assistant":
        raise BadRow(
            f"the prompt ends with the assistant's turn (turn {start}), so the answers have nothing to answer."
        )
    return chats
