"""One raw row of preference data to one example: its chosen sequence, and then its rejected one."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..chat.pair_rows import read_pair, rows_of_pair
from ..read.pair_columns import SIDES
from ..read.values import shared_length
from ..types import BadRow
from .encode import EncodedExample, RowEncoder, RowFindings


class PairEncoder(RowEncoder):
    def encode(
        self, raw: Any, columns: dict[str, str], folders: list[Path], findings: RowFindings, *, questions: bool
    ) -> list[EncodedExample]:
        rows = rows_of_pair(raw, columns)
        findings.facts.add(f"format:pairs ({'whole chats' if rows[0].format == 'messages' else 'prompt and answers'})")
        findings.note_unused([name for name in rows[0].unused() if name in rows[1].unused()])
        chats = read_pair(rows, system=self.config.system, sees=self._placer is not None)
        limit = f"data.max_length={self.config.max_length}"
        sides: list[EncodedExample] = []
        for side, chat in zip(SIDES, chats, strict=True):
            cut_before = findings.cut_tokens
            example = self._chat(chat, folders, findings, questions and not sides)
            if not (end := example.learned.rfind(1, 1) + 1):
                if findings.cut_tokens > cut_before:
                    raise BadRow(f"{limit} cuts the {side} answer away. Raise it, or shorten the prompt.")
                raise BadRow(
                    f"the {side} answer has no token to score: its weight is 0, or the template leaves it out."
                )
            # Nothing comes before the first token, and what follows the answer changes nothing.
            sides.append(replace(example, ids=example.ids[:end], learned=bytearray(1) + example.learned[1:end]))
        chosen, rejected = sides
        if chosen.ids == rejected.ids:
            why = f"{limit} has cut them. Raise it" if findings.cut_tokens else "the chat template has written them"
            raise BadRow(f"the chosen and the rejected answer are equal once {why}.")
        shared = shared_length(chosen.ids, rejected.ids)
        if chosen.media and shared < min(side.learned.index(1) for side in sides):
            raise BadRow("the chat template writes the prompt in another way for each answer, so it can't be shared.")
        ids, learned = chosen.ids + rejected.ids, chosen.learned + rejected.learned
        return [replace(chosen, ids=ids, learned=learned, chosen_length=len(chosen.ids), shared_length=shared)]
