"""What the stock processor and model make of a row, one example at a time. None of our code is used."""

import av
import torch
from av.video.reformatter import VideoReformatter
from PIL import Image
from qwen_vl_utils.vision_process import fetch_image, smart_nframes, smart_resize
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import resize


def stock_inputs(processor, row, *, prompt_only=False, resize_first=True):
    """With `resize_first`, Qwen's pixels are scaled as `qwen-vl-utils` does it, and not by the processor."""
    messages = row["messages"][:-1] if prompt_only else row["messages"]
    parts = [part for message in messages for part in message["content"]]
    pictures = [Image.open(part["image"]) for part in parts if part["type"] == "image"]
    patch = getattr(processor.image_processor, "patch_size", None) if resize_first else None
    if patch:
        size = processor.image_processor.size
        limits = {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
        pictures = [fetch_image({"image": one, **limits}, patch) for one in pictures]
    options = {"images": pictures} if pictures else {}
    if clips := [_clip(part["video"], patch) for part in parts if part["type"] == "video"]:
        frames, facts = map(list, zip(*clips, strict=True))
        options |= {"videos": frames, "video_metadata": facts, "do_sample_frames": False}
    text = processor.apply_chat_template(messages, add_generation_prompt=prompt_only)
    return dict(processor(text=[text], return_tensors="pt", **options))


def _clip(path, patch):
    with av.open(path) as container:
        fps = float(container.streams.video[0].average_rate)
        converter = VideoReformatter()  # the shared one has threads, which a forked rank would wait for
        rgb = [converter.reformat(frame, format="rgb24", threads=1) for frame in container.decode(video=0)]
        every = [torch.from_numpy(frame.to_ndarray()) for frame in rgb]
    picks = torch.linspace(0, len(every) - 1, smart_nframes({"max_frames": 32}, len(every), fps)).round().long()
    frames = torch.stack(every)[picks].permute(0, 3, 1, 2)
    if patch:
        frames = resize(frames, smart_resize(*frames.shape[2:], 2 * patch), InterpolationMode.BICUBIC)
    return frames, {"fps": fps, "frames_indices": picks.tolist(), "total_num_frames": len(every)}


def labelled(processor, row):
    """The answer and the token that ends it are learned, and the line break after that is not."""
    inputs = stock_inputs(processor, row)
    labels = inputs["input_ids"].clone()
    labels[:, : stock_inputs(processor, row, prompt_only=True)["input_ids"].shape[1]] = -100
    labels[:, -1] = -100
    return inputs | {"labels": labels}


def loss_and_gradients(model, examples):
    """The mean over all labelled tokens. A weight that no example reaches has no entry."""
    model.zero_grad()
    count = sum(int((inputs["labels"] != -100).sum()) for inputs in examples)
    total = 0.0
    for inputs in examples:
        loss = model(**inputs, use_cache=False).loss * (inputs["labels"] != -100).sum() / count
        if loss.requires_grad:
            loss.backward()
        total += loss.item()
    return total, {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same_gradients(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, wanted in theirs.items():
        # The floor is for gradients that are zero but for rounding, such as that of a key's bias.
        assert (ours[name] - wanted).norm() <= 1e-4 * wanted.norm() + 1e-7, name
