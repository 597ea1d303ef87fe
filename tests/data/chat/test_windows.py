"""A long text is tokenised in windows, and gives the tokens of the whole."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from hf_fsdp2_trainer.data.chat import windows
from tests.data.support import TOKENIZER, assistant, prepare, tokens_of, user

PIECES = ["a", "ab", " the", " fox", "7", "123", " ", "\n", "é", "e\u0301", "北京", "👩", "=", "<|end|>", ". "]
SPLIT = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def trained(kind):
    model, trainer = {
        "unigram": (models.Unigram(), trainers.UnigramTrainer(vocab_size=60, special_tokens=["?"], unk_token="?")),
        "wordpiece": (models.WordPiece(unk_token="?"), trainers.WordPieceTrainer(vocab_size=90, special_tokens=["?"])),
    }.get(kind, (models.BPE(), trainers.BpeTrainer(vocab_size=120)))
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Prepend("▁") if kind == "one word" else normalizers.NFC()
    if kind != "one word":
        split = [pre_tokenizers.Split(Regex(SPLIT), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        tokenizer.pre_tokenizer = {
            "gpt2": pre_tokenizers.ByteLevel(add_prefix_space=True),
            "llama3": pre_tokenizers.Sequence(split),
            "unigram": pre_tokenizers.Metaspace(),
            "wordpiece": pre_tokenizers.BertPreTokenizer(),
        }[kind]
    if kind == "gpt2":
        tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    draw = random.Random(0)
    trainer.show_progress = False
    texts = ["".join(draw.choice(PIECES) * draw.randint(1, 3) for _ in range(6)) for _ in range(300)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENIZERS_PARALLELISM", "false")
        tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_special_tokens(["<|end|>"])
    return tokenizer


@pytest.fixture(scope="module", params=["gpt2", "llama3", "one word", "unigram", "wordpiece"])
def backend(request):
    return trained(request.param)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(PIECES), st.sampled_from([1, 1, 2, 5, 33, 700])), min_size=20, max_size=60))
def test_windows_give_the_tokens_and_offsets_of_the_whole(backend, runs):
    text = "".join(piece * times for piece, times in runs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "WINDOW", 512)
        patch.setattr(windows, "MARGIN", 64)
        ids, offsets = windows.encode_in_windows(backend, text)
    whole = backend.encode(text, add_special_tokens=False)
    assert (ids.tolist(), list(map(tuple, offsets.tolist()))) == (whole.ids, whole.offsets)


def test_a_long_row_never_reaches_the_tokenizer_whole_and_keeps_its_examples(tmp_path, monkeypatch):
    long = "The red fox, 北京. " * 9000
    rows = [
        {"text": long},
        {"prompt": "Q", "completion": long},
        {"messages": [user("Q <|im_end|>"), assistant("A"), user(long), assistant("B")]},
    ]
    lengths, of = [], windows._Window.of
    monkeypatch.setattr(windows._Window, "of", lambda *args: lengths.append(args[3] - args[2]) or of(*args))
    results = []
    for window in (windows.WINDOW, 10**9):
        monkeypatch.setattr(windows, "WINDOW", window)
        for length in (4096, 10**6):
            prepared = prepare(rows, TOKENIZER, max_length=length, cache_dir=tmp_path / str(window))
            results.append((tokens_of(prepared.train), prepared.notes, prepared.train.fingerprint))
    assert results[:2] == results[2:] and set(lengths) == {2**16}
