import base64
import copy
import functools
import http.server
import threading
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch.distributed as dist

from hf_fsdp2_trainer.data.cache.preparation import prepare_data
from hf_fsdp2_trainer.models.families import make_codec
from hf_fsdp2_trainer.recipe.data_config import DataConfig
from tests.data.support import assistant, learned, prepare, refusal, text_of, tokens_of, user
from tests.ranks import run_ranks
from tests.tiny import write_jsonl
from tests.tiny_vision import FAMILIES, config_and_processor, mixed_rows, picture, row, write_video


def vision(family="qwen2_vl"):
    config, processor = config_and_processor(family)
    processor = copy.deepcopy(processor)
    return processor, make_codec(config, processor, DataConfig())


PROCESSOR, CODEC = vision()
TOKENIZER = PROCESSOR.tokenizer
PAD = TOKENIZER.convert_tokens_to_ids("<|image_pad|>")


def seen(data, **settings):
    return prepare(data, PROCESSOR, codec=CODEC, **settings)


def refused(data, **settings):
    return refusal(data, PROCESSOR, codec=CODEC, **settings)


@pytest.fixture
def image(tmp_path):
    picture().save(tmp_path / "a.png")
    return tmp_path / "a.png"


def test_every_row_shape_gives_the_processors_tokens(image, tmp_path):
    def parts(part, **columns):
        return {"messages": [user([part, {"type": "text", "text": "What?"}]), assistant("14")], **columns}

    uri = "data:image/png;base64," + base64.b64encode(image.read_bytes()).decode()
    rows = [
        parts({"type": "image", "image": "a.png"}),
        parts({"type": "image", "path": str(image), "text": None}),
        parts({"type": "image_url", "image_url": {"url": uri}}),
        parts({"type": "image_url", "value": "a.png"}),
        parts({"type": "image"}, images=["a.png"]),
        {"messages": [user("<image>What?"), assistant("14")], "images": ["a.png"]},
        {
            "conversations": [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "14"}],
            "image": "a.png",
        },
        {"instruction": "What?", "output": "14", "images": '["a.png"]'},
        {"image": "a.png", "query": "What?", "label": ["14", "14.0"]},
    ]
    examples = seen(write_jsonl(tmp_path / "a.jsonl", rows)).train
    text = PROCESSOR.apply_chat_template(rows[0]["messages"], tokenize=False)
    expected = PROCESSOR(text=text, images=[picture()])
    for example in examples:
        assert example.input_ids.tolist() == list(expected["input_ids"][0])
        assert learned(example, TOKENIZER) == ["14<|im_end|>"] and len(example.media) == 1
    assert examples.patches.tolist() == [len(expected["pixel_values"])] * len(rows)
    assert examples[0].media[0].source == str(image)


def test_a_chartqa_parquet_file(image, tmp_path):
    rows = {
        "image": [image.read_bytes()] * 20,
        "query": ["What?"] * 20,
        "label": [[str(n), "x"] for n in range(20)],
    }
    table = datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image())
    table.to_parquet(tmp_path / "charts.parquet")
    source = {"path": tmp_path / "charts.parquet", "split": "train[:10%]"}
    columns = {"prompt": "query", "completion": "label", "images": "image"}
    prepared = seen(source, eval=source, columns=columns, system="Be brief.")
    assert [learned(example, TOKENIZER) for example in prepared.train] == [["0<|im_end|>"], ["1<|im_end|>"]]
    prompt = prepared.eval.prompt(1)
    assert prompt.references == ("1", "x") and prompt.media[0].source == image.read_bytes()
    assert "Be brief." in text_of(prompt, TOKENIZER) and text_of(prompt, TOKENIZER).endswith("assistant\n")
    for given in (table.select([0, 1]), list(table.select([0, 1]))):  # Encoded, and as PIL images.
        from_python = prepare_data(DataConfig(system="Be brief."), PROCESSOR, codec=CODEC, train_rows=given)
        assert tokens_of(from_python.train) == tokens_of(prepared.train)


@pytest.mark.parametrize("family", FAMILIES)
def test_media_tokens_are_never_labels(family, tmp_path):
    processor, codec = vision(family)
    rows = list(mixed_rows(tmp_path, video=family != "smolvlm").values())
    for example in prepare(rows, processor, codec=codec, train_on="all").train:
        labels = "".join(learned(example, processor.tokenizer))
        assert not any(word in labels for word in ("vision", "_pad", "image>", "img>", "seconds", "<row"))
        codec.decode(example.input_ids, example.media)


def test_a_spelled_image_token_is_text(image):
    prepared = seen(
        [row(("image", str(image)), "Is <|image_pad|> or <image> a token?"), row(("image", str(image)), "Q")]
    )
    spelled, plain = prepared.train
    assert (spelled.input_ids == PAD).sum() == (plain.input_ids == PAD).sum()
    assert "<|image_pad|> or <image> a" in text_of(spelled, TOKENIZER) and "stay plain text" in prepared.notes[0]


def test_max_length_never_cuts_through_an_image(image):
    rows = [
        {
            "messages": [user("<image>Q"), assistant("A"), user("<image>Q"), assistant("B")],
            "images": [str(image)] * 2,
        }
    ]
    (whole,) = seen(rows).train
    pads = np.flatnonzero(whole.input_ids == PAD)
    each = len(pads) // 2
    opens, closes = int(pads[each]) - 1, int(pads[-1]) + 1
    for length in range(opens, closes + 2):
        examples = seen(rows, max_length=length).train
        images = 2 if length > closes else 1
        assert examples.lengths[0] == (length if images == 2 else opens)
        assert len(examples[0].media) == images and (examples[0].input_ids == PAD).sum() == images * each
        assert examples.patches[0] == 4 * images * each


def test_bad_media_are_named_with_file_and_line(image, tmp_path):
    (tmp_path / "damaged.png").write_bytes(b"not an image")
    for prompt, images, words in [
        ("Q", ["gone.png"], "image gone.png is not there"),
        ("Q", ["damaged.png"], "image damaged.png"),
        ("<image><image>Q", ["a.png"], 'the text has 2 <image> markers but "images" lists 1.'),
        ("<image>Q", [], 'the row has no "images"'),
        ("Q", ["a.png"] * 9, "image a.png and 8 more"),
    ]:
        rows = [{"prompt": "Q", "completion": "A"}, {"prompt": prompt, "completion": "A", "images": images}]
        path = write_jsonl(tmp_path / "a.jsonl", rows)
        message = refused(path, max_length=len(seen([row(("image", str(image)), "Q")]).train[0].input_ids))
        assert message.startswith(f"{path}, line 2: ") and words in message


def test_a_text_model_never_drops_an_image(image):
    rows = [{"prompt": "<image> is text here", "completion": "A"}] * 99
    assert "<image> is text" in text_of(prepare(rows).train[0])
    assert "reads only text" in refusal([*rows, row(("image", str(image)), "Q")], on_bad_row="skip")


def test_the_cache_follows_the_image_files(image, tmp_path):
    rows = [{"prompt": "Q", "completion": "A", "image": name} for name in ["a.png"] * 20 + ["late.png"]]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    before = seen(path, on_bad_row="skip").train
    picture().save(tmp_path / "late.png")
    assert (len(before), len(seen(path, on_bad_row="skip").train)) == (20, 21)
    picture(168, 112).save(image)
    assert seen(path, on_bad_row="skip").train.lengths[0] > before.lengths[0]
    (elsewhere := tmp_path / "elsewhere").mkdir()
    assert "is not there" in refused(write_jsonl(elsewhere / "a.jsonl", rows), on_bad_row="skip")


def test_downloads_reach_a_node_that_has_its_own_cache(image, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)

    def work():
        dist.init_process_group("gloo")
        url = f"http://127.0.0.1:{server.server_port}/a.png"
        (example,) = seen([row(("image", url), "Q")], cache_dir=tmp_path / str(dist.get_rank())).train
        return Path(example.media[0].source)

    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        paths = run_ranks(2, work)
        server.shutdown()
    for rank, path in enumerate(paths):
        assert path.is_relative_to(tmp_path / str(rank)) and path.read_bytes() == image.read_bytes()


def test_a_messages_own_images_and_videos(image, tmp_path):
    video = str(tmp_path / "a.mp4")
    write_video(video)
    for kind, path in (("image", str(image)), ("video", video)):
        for text in ("What?", f"<{kind}>What?", f"What is <{kind}> of?"):
            own = seen([{"messages": [user(text) | {f"{kind}s": [path]}, assistant("14")]}]).train
            column = seen([{"messages": [user(text), assistant("14")], f"{kind}s": [path]}]).train
            assert tokens_of(own) == tokens_of(column) and [media.kind for media in own[0].media] == [kind]


@pytest.mark.parametrize(
    ("message", "columns", "words"),
    [
        (user("<video>Q"), {}, 'the text has 1 <video> marker but the row has no "videos"'),
        (user("<image><image>Q") | {"images": ["a.png"]}, {}, '2 <image> markers but its "images" lists 1'),
        (user([{"type": "video", "video": "a.mp4", "video_start": 0, "video_end": 1}]), {}, "shown whole"),
        (user("Q"), {"videos": [{"path": "a.mp4", "video_start": 2}]}, "shown whole"),
        (user("Q"), {"video": "a.mp4", "video_end": 2}, "shown whole"),
    ],
)
def test_media_that_would_be_shown_otherwise_than_the_row_says(message, columns, words):
    assert words in refused([{"messages": [message, assistant("A")], **columns}])
