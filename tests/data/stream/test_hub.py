"""Hub data sets, downloaded and streamed, from a server on loopback."""

import functools
import io
import json

import pytest
from huggingface_hub import constants

from hf_fsdp2_trainer.models.families import make_codec
from hf_fsdp2_trainer.recipe.data_config import DataConfig
from tests.data.stream.streams import Read, assert_resumes, numbered, parquet
from tests.data.support import answers, prepare, refusal, tokens_of
from tests.hub import TOKEN, local_hub
from tests.tiny_vision import config_and_processor, picture

CARD = b"""---
configs:
- config_name: main
  data_files:
  - {split: train_sft, path: main/train_sft-*}
  - {split: test, path: main/test-*}
- config_name: other
  data_files:
  - {split: train, path: other/*}
---
"""
both_ways = pytest.mark.parametrize("streaming", [False, True])


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with local_hub(tmp_path, monkeypatch) as hub:
        files = {f"main/train_sft-{part}.parquet": parquet(numbered(range(3 * part, 3 * part + 3))) for part in (0, 1)}
        files |= {"main/test-0.parquet": parquet(numbered(range(300), "t")), "other/a.parquet": parquet(numbered("xy"))}
        hub.first = hub.commit("me/chats", files | {"README.md": CARD})
        yield hub


def loaded(source, streaming):
    return Read(source, shuffle=False).all if streaming else answers(prepare(source).train)


@both_ways
def test_configurations_splits_and_revisions(hub, streaming):
    main, other = ({"path": "me/chats", "name": name} for name in ("main", "other"))
    assert loaded(main | {"split": "train_sft"}, streaming) == list("012345")
    assert loaded(main | {"split": "train_sft+test", "max_rows": 8}, streaming) == [*"012345", "t0", "t1"]
    held = prepare(other, eval=main, streaming=streaming).eval
    assert answers(held) == [f"t{number}" for number in range(300)]
    hub.commit("me/chats", hub.revisions["me/chats"]["main"][1] | {"other/a.parquet": parquet(numbered("z"))})
    assert loaded(other, streaming) == ["z"]
    assert loaded(other | {"revision": hub.first}, streaming) == ["x", "y"]


@both_ways
def test_a_wrong_name_is_told_with_the_right_ones(hub, streaming):
    def message(**keys):
        return refusal({"path": "me/chats"} | keys, streaming=streaming)

    assert "['main', 'other']" in message() and "['main', 'other']" in message(name="mian")
    assert 'has no split "train". It has: train_sft, test.' in message(name="main")
    assert "['train_sft', 'test']" in message(name="main", split="valid")
    assert "Revision 'v2' doesn't exist" in message(name="other", revision="v2")
    assert "'me/chast' doesn't exist on the Hub" in message(path="me/chast")


@both_ways
def test_a_gated_set_needs_a_token_that_has_access(hub, streaming, monkeypatch):
    hub.gated.add("me/chats")
    source = {"path": "me/chats", "name": "other"}
    assert "must be authenticated" in (message := refusal(source, streaming=streaming)) and "hf auth login" in message
    monkeypatch.setenv("HF_TOKEN", "hf_without_access")
    assert "to ask for access" in refusal(source, streaming=streaming)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert loaded(source, streaming) == ["x", "y"]


@both_ways
def test_a_dropped_connection_is_taken_up_again(hub, streaming):
    hub.drops["main/train_sft-1.parquet"] = 2
    assert loaded({"path": "me/chats", "name": "main", "split": "train_sft"}, streaming) == list("012345")
    assert hub.drops["main/train_sft-1.parquet"] == 0


def test_a_download_that_keeps_breaking_is_one_message_and_a_whole_one_serves_offline(hub, monkeypatch):
    source = {"path": "me/chats", "name": "other"}
    hub.drops["other/a.parquet"] = 10**6
    assert "me/chats can't be loaded: peer closed connection" in refusal(source)
    hub.drops.clear()
    assert loaded(source, False) == ["x", "y"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    assert loaded(source, False) == ["x", "y"]


@pytest.mark.parametrize("kind", ["parquet", pytest.param("jsonl", marks=pytest.mark.slow)])
def test_a_stream_fetches_only_the_files_that_it_reaches_and_resumes_inside_one(hub, kind):
    write = functools.partial(parquet, group=170) if kind == "parquet" else jsonl
    names = [f"train-{part}.{kind}" for part in range(8)]
    hub.commit("me/large", {name: write(numbered(range(400 * at, 400 * at + 400))) for at, name in enumerate(names)})
    read = functools.partial(Read, "me/large", shuffle_buffer=70, batch_size=60)
    whole = assert_resumes(read, after=[3, 4, 5, 6, 7, 8, 15], most=1)
    assert len(set(whole.all)) == 960
    reached = list(dict.fromkeys(names[int(answer) // 400] for answer in whole.all))
    assert len(reached) == 3 and reached != names[:3]
    assert len(set(hub.served) - {names[0], *reached}) <= 1  # The first is checked, and one is read ahead.
    hub.served.clear()
    read(start=whole.positions[14], most=1)
    assert not set(hub.served) & set(reached[:2]) - {names[0]}


def test_streamed_images_are_those_of_the_download_in_a_folder_and_by_url(hub):
    config, processor = config_and_processor()
    codec, files = make_codec(config, processor, DataConfig()), {}
    for number in range(3):
        picture(seed=number).save(file := io.BytesIO(), "PNG")
        files[f"train/{number}.png"] = file.getvalue()
    rows = [row | {"file_name": f"{number}.png"} for number, row in enumerate(numbered(range(3)))]
    hub.commit("me/pictures", files | {"train/metadata.jsonl": jsonl(rows)})
    expected = list(zip(tokens_of(prepare("me/pictures", processor, codec=codec).train), files.values(), strict=True))

    def show(examples):
        return list(zip(tokens_of(examples), [example.media[0].source for example in examples], strict=True))

    read = functools.partial(Read, shuffle=False, processor=processor, codec=codec, show=show)
    assert read("me/pictures").all == expected
    urls = [f"{hub.url}/datasets/me/pictures/resolve/main/{name}" for name in files]
    assert read(rows=[row | {"image": url} for row, url in zip(numbered(range(3)), urls, strict=True)]).all == expected
