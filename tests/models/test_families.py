import pickle

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from hf_fsdp2_trainer.data.media.resolve import resolve
from hf_fsdp2_trainer.data.types import BadRow
from hf_fsdp2_trainer.models.families import make_codec, patch_cost, worst_case
from hf_fsdp2_trainer.models.parts import part_of_module, parts_of
from hf_fsdp2_trainer.recipe.data_config import DataConfig
from hf_fsdp2_trainer.runtime.errors import UserError
from tests.tiny_vision import FAMILIES, config_and_processor, mixed_rows, picture, row, write_video
from tests.vision_reference import stock_inputs

QWENS = FAMILIES[:3]


def codec_of(family, **data):
    config, processor = config_and_processor(family)
    return config, processor, pickle.loads(pickle.dumps(make_codec(config, processor, DataConfig(**data))))


def media_of(value, kind="image"):
    return resolve(value, kind, [], "unused")


def ours(codec, processor, one):
    parts = [part for part in one["messages"][0]["content"] if part["type"] != "text"]
    media = [media_of(part[part["type"]], part["type"]) for part in parts]
    text, rest, patches = "", processor.apply_chat_template(one["messages"]), 0
    for item in media:
        before, rest = rest.split(codec.placeholders[item.kind], 1)
        expansion, count = codec.expand(item)
        text, patches = text + before + expansion, patches + count
    ids = np.array(processor.tokenizer(text + rest).input_ids)
    return ids, codec.decode(ids, media), patches


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_pixels_and_positions_are_the_stock_ones(family, tmp_path):
    config, processor, codec = codec_of(family)
    body = transformers.AutoModel.from_config(config)
    for one in mixed_rows(tmp_path, video=family != "smolvlm").values():
        ids, decoded, patches = ours(codec, processor, one)
        stock = stock_inputs(processor, one)
        assert ids.tolist() == stock["input_ids"][0].tolist()
        inputs = codec.collate([decoded], packed=False)
        assert stock.keys() - inputs.keys() <= {"input_ids", "attention_mask", "pixel_attention_mask"}
        for key, value in inputs.items():
            torch.testing.assert_close(value, stock[key], check_dtype=False)
        pixels = sum(value.numel() for key, value in inputs.items() if key.startswith("pixel_values"))
        assert pixels == patches * config.vision_config.patch_size**2 * (3 if family == "smolvlm" else 6)
        if family != "smolvlm":
            axes, _ = body.get_rope_index(**stock)
            packed = codec.collate([decoded, decoded], packed=True)["position_ids"]
            assert packed[1:].equal(axes.repeat(1, 1, 2))
            assert packed[0, 0].tolist() == 2 * list(range(len(ids)))


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl", "smolvlm"])
def test_the_header_foretells_what_decoding_gives(family):
    _, processor, codec = codec_of(family, max_pixels=20_000)

    @settings(max_examples=30)
    @given(st.integers(2, 400), st.integers(2, 400))
    def check(width, height):
        ids, decoded, _ = ours(codec, processor, row(("image", picture(width, height))))
        assert decoded["pixel_values"].isfinite().all()
        assert processor.image_token_id in ids

    check()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("limits", [{"max_length": 100}, {"max_pixels": 10_000}, {"max_pixels": 1024}])
def test_the_saved_processor_has_the_limits_of_training(family, limits, tmp_path):
    _, processor, codec = codec_of(family, max_frames=32, **limits)
    processor.save_pretrained(tmp_path)
    again = transformers.AutoProcessor.from_pretrained(tmp_path)
    picture(500, 400).save(tmp_path / "a.png")
    rows = [row(("image", str(tmp_path / "a.png")))]
    if family != "smolvlm":
        rows.append(row(("video", str(write_video(tmp_path / "a.mp4", size=(160, 128))))))
    for one in rows:
        stock = stock_inputs(again, one, resize_first=False)
        assert ours(codec, processor, one)[0].tolist() == stock["input_ids"][0].tolist()
    assert codec.fingerprint != codec_of(family)[2].fingerprint or family == "smolvlm"


@pytest.mark.parametrize("family", QWENS)
def test_a_page_scan_and_a_long_video_leave_room_for_text(family, tmp_path, capfd):
    _, processor, codec = codec_of(family)
    assert "max_pixels is lowered" in capfd.readouterr().err
    page = media_of(b"P5 2550 3300 255 ")
    film = media_of([b"P5 1920 1080 255 "] * 500, "video")
    for media in (page, film):
        assert 2500 < len(processor.tokenizer.tokenize(codec.expand(media)[0])) <= 3072


def test_a_limit_below_one_tile_shrinks_the_tile():
    _, processor, codec = codec_of("smolvlm", max_pixels=16 * 16)
    ids, decoded, patches = ours(codec, processor, row(("image", picture())))
    assert decoded["pixel_values"].shape == (1, 1, 3, 16, 16)
    assert (patches, np.count_nonzero(ids == processor.image_token_id)) == (4, 1)


@pytest.mark.parametrize(("frames", "pairs"), [(1, 1), (3, 2), (50, 4)])
def test_a_video_given_as_frames(frames, pairs):
    _, processor, codec = codec_of("qwen2_5_vl", max_frames=9)
    _, decoded, _ = ours(codec, processor, row(("video", [picture(56 + at, 56) for at in range(frames)])))
    assert decoded["video_grid_thw"].tolist() == [[pairs, 4, 4]]
    assert decoded["second_per_grid_ts"].tolist() == [6.25 if frames == 50 else 1]


@pytest.mark.parametrize("family", ["qwen2_vl", "smolvlm"])
def test_an_image_that_changed_after_tokenising_is_a_bad_row(family):
    _, processor, codec = codec_of(family)
    ids, _, _ = ours(codec, processor, row(("image", picture(100, 100))))
    with pytest.raises(BadRow, match="may have changed"):
        codec.decode(ids, [media_of(picture(200, 30))])


def test_what_a_family_does_not_take():
    with pytest.raises(BadRow, match="times as long"):
        codec_of("qwen2_vl")[2].expand(media_of(picture(900, 4)))
    with pytest.raises(BadRow, match="images only"):
        codec_of("smolvlm")[2].expand(media_of([picture()], "video"))
    for family, data, message in [
        ("smolvlm", {"min_pixels": 100}, "no effect"),
        ("smolvlm", {"max_pixels": 100}, "one token covers"),
        ("qwen2_vl", {"max_pixels": 100}, "one token covers"),
        ("qwen2_vl", {"min_pixels": 10**7}, "min_pixels"),
        ("qwen2_vl", {"max_frames": 1}, "max_frames"),
    ]:
        with pytest.raises(UserError, match=message):
            codec_of(family, **data)
    with pytest.raises(UserError, match="'llava'"):
        make_codec(transformers.LlavaConfig(), None, DataConfig())


def test_a_text_model_has_no_codec():
    config = transformers.LlamaConfig()
    assert make_codec(config, None, DataConfig()) is None
    assert worst_case(config, DataConfig(), 100) is None
    assert patch_cost(config) == 0


def test_the_cost_of_a_patch_follows_the_weights():
    config = transformers.Qwen2VLConfig(text_config={"num_hidden_layers": 2}, vision_config={"depth": 2})
    with torch.device("meta"):
        body = transformers.AutoModel.from_config(config)
    tower, decoder = (
        sum(map(torch.numel, part.parameters())) for part in (body.visual.blocks, body.language_model.layers)
    )
    assert tower / decoder < patch_cost(config) < 1.2 * tower / decoder


@pytest.mark.parametrize("family", FAMILIES)
def test_the_worst_case_runs_and_is_mostly_images(family):
    config, _ = config_and_processor(family)
    inputs = worst_case(config, DataConfig(max_length=100), 200)
    assert inputs["input_ids"].shape == (1, 200)
    assert (inputs["input_ids"] == config.image_token_id).sum() > 130
    assert transformers.AutoModelForImageTextToText.from_config(config)(**inputs).loss.isfinite()


@pytest.mark.parametrize("family", FAMILIES)
def test_parts(family):
    model = transformers.AutoModelForImageTextToText.from_config(config_and_processor(family)[0])
    lora = LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"])
    for wrapped in (False, True):
        model = get_peft_model(model, lora) if wrapped else model
        for name, part in parts_of(model).items():
            words = {
                "projector": ("merger", "connector"),
                "vision": ("visual", "vision"),
                "embeddings": ("embed_tokens", "lm_head"),
                "language": ("",),
            }
            assert part == next(key for key, marks in words.items() if any(mark in name for mark in marks))
            assert part_of_module(model, name.rpartition(".")[0]) == part
