"""Tiny vision models with their real processors, and pictures and videos for them. Nothing is downloaded."""

import av
import numpy as np
import torch
import transformers
from av.video.reformatter import VideoReformatter
from PIL import Image

from tests.tiny import byte_tokenizer

FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "smolvlm")
TEXT_ONLY = ("gemma4", "mistral3", "llama4")

TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"] + [
    f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)
]


def chat_template(image, video):
    return (
        "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' }}"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        "{% if part.type == 'image' %}" + image + "{% elif part.type == 'video' %}" + video + ""
        "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )


QWEN_TEMPLATE = chat_template(*(f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")))


def _text_config(tokenizer):
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "initializer_range": 0.1,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }


def _qwen(family, text, vision):
    tokenizer = byte_tokenizer(QWEN_TOKENS)
    tokenizer.chat_template = QWEN_TEMPLATE
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 2, 2]}
    text = _text_config(tokenizer) | {"rope_parameters": rope} | text
    third = family.startswith("qwen3")
    if family.startswith("qwen3_5"):
        linear = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
        linear |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
        text = linear | text | {"rope_parameters": text["rope_parameters"] | {"partial_rotary_factor": 1.0}}
    if family.endswith("_moe"):
        text = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16} | text
    if family == "qwen3_5_moe":
        text = {"shared_expert_intermediate_size": 16} | {key: text[key] for key in text.keys() - {"intermediate_size"}}
    wide = {"hidden_size": 16, "intermediate_size": 32, "out_hidden_size": text["hidden_size"]}
    own = {
        "qwen2_vl": {"embed_dim": 16, "mlp_ratio": 2, "hidden_size": text["hidden_size"]},
        "qwen2_5_vl": wide | {"window_size": 56, "fullatt_block_indexes": [1], "tokens_per_second": 2},
        "qwen3_vl": wide | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
        "qwen3_5": wide | {"num_position_embeddings": 16},
    }[family.removesuffix("_moe")]
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text | ({"head_dim": 16} if third else {}),
        vision_config={"depth": 2, "num_heads": 2, "initializer_range": 0.1} | own | vision,
        **dict(zip(names, tokenizer.convert_tokens_to_ids(QWEN_TOKENS), strict=True)),
    )
    # The limits of the published models.
    if third:
        size = {"shortest_edge": 4096, "longest_edge": 16777216}
        images = transformers.Qwen2VLImageProcessor(patch_size=16, size=size)
        videos = transformers.Qwen3VLVideoProcessor(size={"shortest_edge": 4096, "longest_edge": 25165824})
        kind = transformers.Qwen3VLProcessor
    else:
        size = {"shortest_edge": 3136, "longest_edge": 12845056}
        images = transformers.Qwen2VLImageProcessor(size=dict(size))
        videos = transformers.Qwen2VLVideoProcessor(size=dict(size))
        kind = transformers.Qwen2VLProcessor if family == "qwen2_vl" else transformers.Qwen2_5_VLProcessor
    return config, kind(images, tokenizer, videos, chat_template=QWEN_TEMPLATE)


def _smolvlm(text, vision, second):
    """Of the type `idefics3`, as SmolVLM is: tiles of 32 pixels, up to 2 x 2 and an overview."""
    tokenizer = byte_tokenizer(SMOL_TOKENS)
    tokenizer.chat_template = chat_template("<image>", "")
    config = (transformers.SmolVLMConfig if second else transformers.Idefics3Config)(
        text_config=_text_config(tokenizer) | {"model_type": "llama"} | text,
        vision_config=TOWER | {"image_size": 32, "patch_size": 8, "initializer_range": 0.1} | vision,
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    settings = {"image_seq_len": 4, "chat_template": tokenizer.chat_template}
    if second:
        images, videos = transformers.SmolVLMImageProcessor(**sizes), transformers.SmolVLMVideoProcessor()
        return config, transformers.SmolVLMProcessor(images, tokenizer, videos, **settings)
    images = transformers.Idefics3ImageProcessor(**sizes)
    return config, transformers.Idefics3Processor(images, tokenizer, **settings)


def _gemma3(text, vision):
    """An image is 9 tokens, which is more than the window."""
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(names.values()).backend_tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=chat_template("<start_of_image>", ""),
        extra_special_tokens=names,
    )
    layers = {"head_dim": 16, "sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=_text_config(tokenizer) | layers | {"query_pre_attn_scalar": 12} | text,
        vision_config=TOWER | {"image_size": 48, "patch_size": 8, "vision_use_head": False} | vision,
        mm_tokens_per_image=9,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()},
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 48, "width": 48})
    return config, transformers.Gemma3Processor(images, tokenizer, tokenizer.chat_template, image_seq_length=9)


def _text_only(family, text, vision):
    """With a tokenizer in place of a processor."""
    tokenizer = byte_tokenizer(["<image>", "<video>", "<audio>"])
    image, video, audio = range(len(tokenizer) - 3, len(tokenizer))
    own_text, own_vision, rest = {
        "gemma4": (
            {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 7}
            | {"global_head_dim": 32, "num_kv_shared_layers": 2, "final_logit_softcapping": 30.0}
            | {"vocab_size_per_layer_input": len(tokenizer), "hidden_size_per_layer_input": 8}
            | {"use_bidirectional_attention": "vision"},
            {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16, "use_clipped_linears": True},
            {"image_token_id": image, "video_token_id": video, "audio_token_id": audio}
            | {"audio_config": {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}},
        ),
        "mistral3": ({"model_type": "mistral"}, {"model_type": "pixtral", "head_dim": 8}, {"image_token_index": image}),
        "llama4": (
            {"intermediate_size_mlp": 64, "num_local_experts": 2, "no_rope_layer_interval": 2}
            | {"attention_chunk_size": 16, "floor_scale": 8},
            {"image_size": 28, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
            {"image_token_index": image},
        ),
    }[family]
    text = _text_config(tokenizer) | {"head_dim": 16} | own_text | text
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=TOWER | own_vision | vision, **rest
    )
    return config, tokenizer


def config_and_processor(family="qwen2_vl", text=None, vision=None):
    text, vision = text or {}, vision or {}
    if family in TEXT_ONLY:
        return _text_only(family, text, vision)
    if family == "gemma3":
        return _gemma3(text, vision)
    if family.startswith("smolvlm"):
        return _smolvlm(text, vision, second=family == "smolvlm2")
    return _qwen(family, text, vision)


def save_vision_model(folder, family="qwen2_vl", dtype=torch.float32, text=None, vision=None):
    """Write a model of two blocks a stack, and its processor. `text` and `vision` change its config."""
    config, processor = config_and_processor(family, text, vision)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    if family == "gemma3":  # it starts at zero, which would hide every image
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    (model if dtype == model.dtype else model.to(dtype)).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def picture(width=84, height=56, seed=0):
    """Smooth blobs of colour, different for each seed."""
    spots = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), dtype=np.uint8)
    return Image.fromarray(spots).resize((width, height))


def write_video(path, frames=12, fps=4, size=(64, 64), codec="mpeg4", draw=picture):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=fps)
        stream.width, stream.height = size
        for index in range(frames):
            frame = av.VideoFrame.from_image(draw(*size, index))
            # PyAV's shared converter would start threads, which a forked rank would wait for.
            container.mux(stream.encode(VideoReformatter().reformat(frame, format=stream.pix_fmt, threads=1)))
        container.mux(stream.encode())
    return path


def row(*parts, answer="a fox"):
    """One question and answer. A part is text, or `("image" | "video", value)`."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": part[0], part[0]: part[1]}
        for part in parts
    ]
    reply = [{"type": "text", "text": answer}]
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": reply}]}


def mixed_rows(folder, video=True):
    """Rows by name, with their files written to `folder`: text, image, images, and video and both."""
    paths = []
    for index, size in enumerate([(84, 56), (60, 130), (100, 100), (40, 30)]):
        picture(*size, seed=index).save(folder / f"{index}.png")
        paths.append(("image", str(folder / f"{index}.png")))
    rows = {
        "text": row("What runs?", answer="The red fox runs."),
        "image": row(paths[0], "What is it?", answer="a hill"),
        "images": row("Compare ", paths[1], " and ", paths[2], paths[3], answer="They differ."),
    }
    if video:
        clip = ("video", str(write_video(folder / "clip.mp4")))
        rows["video"] = row(clip, "What moves?", answer="colours")
        rows["both"] = row(clip, " Is ", paths[1], " in it?", answer="no")
    return rows
