"""One raw row to its examples."""

import dataclasses
import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...recipe.data_config import DataConfig
from ...runtime.errors import UserError
from ..chat.answers import visible_text, without_reasoning
from ..chat.conversation import Call, Conversation, Tokenised, Turn
from ..chat.formats import read_row
from ..chat.labels import Labeller, TextSpan
from ..chat.messages import ROLES
from ..chat.quick_labels import QuickLabeller
from ..chat.template import Template
from ..chat.tokens import SpanTokenizer, TokenIds
from ..media.placement import ExpandedMedia, MediaPlacer
from ..read.columns import Row, UnskippableRow
from ..types import IMAGE_FAMILIES, BadRow, Media, MediaCodec, Prompt, tokenizer_of

Located = list[tuple[ExpandedMedia, int, int]]
"""Each image or video, with the range of its tokens."""


@dataclass
class EncodedExample:
    ids: TokenIds
    learned: bytearray
    media: tuple[Media, ...] = ()
    patches: int = 0
    questions: tuple[Prompt, ...] = ()
    chosen_length: int = 0
    """For a pair, where the rejected sequence starts."""
    shared_length: int = 0
    """For a pair, how far its two sequences start alike."""


@dataclass
class RowFindings:
    """What a row shows, beside its examples."""

    facts: set[str] = field(default_factory=set)
    """Such as `cut` or `format:Alpaca`. The report counts the rows that have each."""
    cut_tokens: int = 0
    files: list[str] = field(default_factory=list)
    """Paths that the result depends on, whether or not they exist."""

    def note_unused(self, names: Sequence[str], where: str = "") -> None:
        self.facts.update(f"unused:{name[:40]}{where}" for name in names[:20])


def template_of(processor: Any) -> str | dict[str, str] | None:
    return getattr(processor, "chat_template", None) or tokenizer_of(processor).chat_template


class RowEncoder:
    def __init__(self, config: DataConfig, processor: Any, codec: MediaCodec | None, cache_dir: Path) -> None:
        self.config = config
        self._tokenizer = tokenizer = tokenizer_of(processor)
        if type(tokenizer).__name__ == "MistralCommonBackend":
            raise UserError("mistral-common tokenizers have no Jinja chat template. Use the model's tokenizer.json.")
        self.template: Template | None = None
        self._labeller: Labeller | None = None
        self._no_template: UserError | None = None
        if source := template_of(processor):
            added = [token.content for token in tokenizer.added_tokens_decoder.values()]
            try:
                self.template = Template(source, dict(tokenizer.special_tokens_map), added)
                self._labeller = QuickLabeller(self.template)
            except UserError as error:  # Plain text does not need it.
                self._no_template = error
        self._placer = MediaPlacer(codec, self.template, cache_dir) if codec else None
        guarded = {*self.template.framing, *self.template.stops} if self.template else set()
        self._placeholders = sorted(codec.placeholders.values()) if codec else []
        self.tokens = SpanTokenizer(tokenizer, guarded.union(self._placeholders))
        stops = self.template.stops - self.template.inner_stops if self.template else set()
        self._stops = {stop: self.tokens.ids[stop] for stop in stops if stop in self.tokens.ids}
        # A processor adds the BOS that its template lacks; a tokenizer's `apply_chat_template` does not.
        self._chat_bos = self.tokens.bos if tokenizer is not processor else None

    def start_batch(self) -> None:
        if self._labeller:
            self._labeller.forget()

    def encode(
        self, raw: Any, columns: dict[str, str], folders: list[Path], findings: RowFindings, *, questions: bool
    ) -> list[EncodedExample]:
        """Raises `BadRow`. A row that has no label gives no example."""
        row = Row(raw, columns)
        findings.facts.add(f"format:{row.format}")
        findings.note_unused(row.unused())
        content = read_row(row, system=self.config.system, sees=self._placer is not None)
        if isinstance(content, Conversation):
            examples = [self._chat(content, folders, findings, questions)]
        else:
            if self.config.system:
                findings.facts.add("no system")
            if isinstance(content, str):
                examples = self._document(content, findings)
            else:
                examples = [self._pretokenised(content, findings)]
        for example in examples:
            example.learned[:1] = bytes(len(example.learned[:1]))  # Nothing comes before the first token.
        examples = [example for example in examples if 1 in example.learned]
        if not examples:
            findings.facts.add("cut to nothing" if "cut" in findings.facts else "unlabelled")
            findings.facts.discard("cut")
            findings.cut_tokens = 0
        return examples

    def _pretokenised(self, row: Tokenised, findings: RowFindings) -> EncodedExample:
        if stray := [number for number in row.ids if not 0 <= number < self.tokens.size]:
            raise BadRow(
                f'"input_ids" has {stray[0]}, but the tokenizer has {self.tokens.size:,} tokens. '
                "Was it tokenised for another model?"
            )
        return self._cut(EncodedExample(array("i", row.ids), bytearray(row.learned)), [], findings)

    def _document(self, text: str, findings: RowFindings) -> list[EncodedExample]:
        ids, _ = self.tokens.encode([text])
        if token := next((token for token in self._placeholders if token in text), None):
            raise BadRow(f"the text has {token}, but a plain text row has no image or video to put there.")
        opening = array("i", [] if self.tokens.bos is None else [self.tokens.bos])
        ids = ids[1:] if opening and ids[:1] == opening else ids
        if self.tokens.eos is not None and self.tokens.eos not in ids[-1:]:
            ids.append(self.tokens.eos)
        room = max(self.config.max_length - len(opening), 1)
        cuts = [*range(0, len(ids), room), len(ids)]
        if len(cuts) > 2:
            findings.facts.add("split")
            if not opening and cuts[-1] - cuts[-2] == 1 and room > 2:
                cuts[-2] -= 1  # Alone, the end token would not be learned.
        parts = [opening + ids[start:end] for start, end in itertools.pairwise(cuts)]
        return [EncodedExample(part, bytearray(b"\1" * len(part))) for part in parts]

    def _chat(self, chat: Conversation, folders: list[Path], findings: RowFindings, questions: bool) -> EncodedExample:
        for turn in chat.turns:
            findings.note_unused(turn.unused, " (in a message)")
        placed: list[ExpandedMedia] = []
        if attachments := chat.attachments:
            if self._placer is None:
                raise UnskippableRow(
                    f"the row has {'an image' if attachments[0].kind == 'image' else 'a video'}, but the "
                    f"model reads only text here. The families that take images are {IMAGE_FAMILIES}.\n"
                    "Choose one of them, with its processor (preprocessor_config.json), or take the media out."
                )
            placed = self._placer.locate(attachments, folders, findings.files)
        shown, chat = chat, self._escaped(chat, findings)
        answers = [index for index, turn in enumerate(chat.turns) if turn.role == "assistant"]
        if self._labeller is None:
            text, spans = self._bare_pair(chat)
        else:
            labelled = self._labeller.label(chat)
            text, spans = labelled.text, labelled.spans
            for stop, number in self._stops.items():
                if any(text.endswith(stop, 0, own[-1][1]) for at, own in spans.items() if chat.turns[at].learn):
                    findings.facts.add(f"stop:{number}")
            findings.facts.update(f"left out:{what}" for what in labelled.left_out)
            if not self._labeller.template.writes_names and any(t.name and t.role != "tool" for t in chat.turns):
                findings.facts.add("left out:the names of speakers")
            findings.facts.update(f"role:{turn.role}" for turn in chat.turns if turn.role not in ROLES)
            if self._labeller.template.warning:
                findings.facts.add(f"warning:{self._labeller.template.warning}")
        if self.config.train_on == "all":
            marked = [span for index in spans if not chat.turns[index].learn for span in spans[index]]
        else:
            chosen = answers[-1:] if self.config.train_on == "last_turn" else answers
            learned = [index for index in chosen if index >= chat.answers_from and chat.turns[index].learn]
            marked = [span for index in learned for span in spans.get(index, ())]
        example, ranges = self._tokenise(text, sorted(marked), placed, invert=self.config.train_on == "all")
        if self._labeller is None and self.tokens.eos is not None:
            example.ids.append(self.tokens.eos)
            example.learned.append(1)
        if (total := sum(end - start for _, start, end in ranges)) > self.config.max_length:
            names = placed[0].media.name + (f" and {len(placed) - 1} more" if len(placed) > 1 else "")
            raise BadRow(
                f"{names}: {total:,} tokens with no text, and data.max_length is {self.config.max_length:,}. "
                "Raise it, or lower data.max_pixels or data.max_frames."
            )
        for index in self._asked(chat, answers) if questions else ():
            written = "".join(text[start:end] for start, end in spans.get(index, ()))
            if question := self._question(chat, shown, index, placed, written):
                example.questions += (question,)
        return self._cut(example, ranges, findings)

    def _escaped(self, chat: Conversation, findings: RowFindings) -> Conversation:
        turns, escape = [self._escaped_turn(turn) for turn in chat.turns], self.tokens.escape
        tools, options = escape(chat.tools), escape(chat.options)
        if (turns, tools, options) == (chat.turns, chat.tools, chat.options):
            return chat
        findings.facts.add("spelled")
        return dataclasses.replace(chat, turns=turns, tools=tools, options=options)

    def _escaped_turn(self, turn: Turn) -> Turn:
        if not (turn.reasoning or turn.calls or turn.name or turn.call_id or self.tokens.pattern.search(turn.text)):
            return turn
        escape = self.tokens.escape
        parts = [escape(part, thinks=turn.role == "assistant") for part in turn.parts]
        calls = [Call(escape(call.name), escape(call.arguments), escape(call.id)) for call in turn.calls]
        extras = {key: escape(getattr(turn, key)) for key in ("reasoning", "name", "call_id")}
        return dataclasses.replace(turn, parts=parts, calls=calls, **extras)

    def _bare_pair(self, chat: Conversation) -> tuple[str, dict[int, list[TextSpan]]]:
        """With no chat template, a completion continues its prompt."""
        if self._no_template:
            raise self._no_template
        if not chat.is_pair or len(chat.turns) != 2 or chat.tools or chat.attachments or chat.turns[1].reasoning:
            raise UnskippableRow(
                "this row needs a chat template, and the model has none, as is usual for a base model. Set "
                "model.chat_template to a Jinja file, or use the model's instruct version. Plain text, and a "
                "prompt and completion with no system prompt, need none."
            )
        prompt, completion = (turn.text for turn in chat.turns)
        return prompt + completion, {1: [(len(prompt), len(prompt) + len(completion))]}

    def _tokenise(
        self, text: str, spans: list[TextSpan], placed: list[ExpandedMedia], *, invert: bool = False
    ) -> tuple[EncodedExample, Located]:
        """`spans` are learned, or with `invert` all else is."""
        slots = self._placer.slots(text, placed) if self._placer else []
        edges = sorted({0, len(text), *(edge for span in spans for edge in span), *(e for s in slots for e in s.span)})
        media = {slot.span[0]: slot for slot in slots}
        pieces = [media[a].text if a in media else text[a:b] for a, b in itertools.pairwise(edges)]
        ids, ranges = self.tokens.encode(pieces)
        bos = self._chat_bos if self._labeller else self.tokens.bos
        shift = 0
        if bos is not None and bos not in ids[:1]:
            ids.insert(0, bos)
            shift = 1
        at = {edge: index for index, edge in enumerate(edges)}
        learned = bytearray([invert]) * len(ids)
        for start, end in spans:
            first, last = ranges[at[start]][0] + shift, ranges[at[end] - 1][1] + shift
            learned[first:last] = bytes([not invert]) * (last - first)
        located = []
        for slot in slots:
            first, last = (edge + shift for edge in ranges[at[slot.span[0]]])
            learned[first:last] = bytes(last - first)
            located.append((slot.placed, first, last))
        return EncodedExample(ids, learned), located

    def _asked(self, chat: Conversation, answers: list[int]) -> list[int]:
        """The turns that an evaluation has the model write."""
        if self.config.eval_turns == "last":
            return [index for index in answers[-1:] if index]
        return [index for index in answers if index >= max(chat.answers_from, 1) and chat.turns[index].learn]

    def _question(
        self, chat: Conversation, shown: Conversation, answer: int, placed: list[ExpandedMedia], written: str
    ) -> Prompt | None:
        """`written` is the answer as the template has it. None if there is nothing to compare with."""
        turn = shown.turns[answer]
        openers = tuple(sorted(self.template.openers)) if self.template else ("</think>",)
        answers = shown.references or (turn.text,)
        if turn.calls and self.template:
            stop = next((stop for stop in self.template.stops if written.endswith(stop)), "")
            ids, _ = self.tokens.encode([written.removesuffix(stop)])
            answers = (visible_text(self._tokenizer, ids.tolist(), openers),)
        references = tuple(kept for one in answers if (kept := without_reasoning(one, openers)).strip())
        if not references:
            return None
        turns = chat.turns[:answer]
        placed = placed[: len(Conversation(turns).attachments)]
        if self.template is None:
            text = turns[0].text
        else:
            text = self.template.render(self.template.messages(turns), chat, prompt=True)
        example, located = self._tokenise(text, [], placed)
        asked = next((turn.text for turn in reversed(shown.turns[:answer]) if turn.role == "user"), "")
        thought = chat.turns[answer].reasoning or chat.turns[answer].text.rpartition("</think>")[0]
        may_reason = self.template and self.template.reasons and not text.rstrip().endswith(openers)
        reasoning = len(self.tokens.encode([thought])[0]) if thought or may_reason else None
        media = tuple(one.media for one, _, _ in located)
        number = 1 + sum(earlier.role == "assistant" for earlier in turns)
        calls = references[0].replace(without_reasoning(turn.text, openers).strip(), "", 1) if turn.calls else ""
        return Prompt(np.array(example.ids), media, "", asked, references, openers, reasoning, number, calls.strip())

    def _cut(self, example: EncodedExample, located: Located, findings: RowFindings) -> EncodedExample:
        length = self.config.max_length
        if len(example.ids) > length:
            length = next((start for _, start, end in located if start < length < end), length)
            findings.facts.add("cut")
            findings.cut_tokens += len(example.ids) - length
            example.ids, example.learned = example.ids[:length], example.learned[:length]
        kept = [one for one, _, end in located if end <= length]
        example.media = tuple(one.media for one in kept)
        example.patches = sum(one.patches for one in kept)
        return example
