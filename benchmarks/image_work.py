"""The image workload: a Qwen2-VL with random weights, and chats about images of mixed sizes."""

import json
import random
import sys
from pathlib import Path

import torch
from PIL import Image
from qwen_vl_utils import fetch_image

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.tiny_vision import picture, row, save_vision_model

MAX_PIXELS = 448 * 448
# Thumbnails, charts, photographs and pages. Every row has an image: the stock Trainer hangs otherwise.
SIZES = [(112, 112), (224, 168), (336, 224), (400, 300), (640, 480), (850, 1100)]
WORDS = ["red", "bar", "axis", "rises", "left", "total", "chart", "page", "line", "year"]


def write(folder, rows=64, *, smoke=False):
    """Write the model and the rows, and return the model's folder and the JSON Lines file."""
    folder = Path(folder).absolute()
    (folder / "images").mkdir(parents=True, exist_ok=True)
    text = {
        "vocab_size": 32768,
        "hidden_size": 384,
        "intermediate_size": 1536,
        "num_hidden_layers": 1 if smoke else 6,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "initializer_range": 0.02,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]},
    }
    vision = {"depth": 1 if smoke else 6, "embed_dim": 192, "mlp_ratio": 4, "num_heads": 3}
    model = save_vision_model(folder / "model", text=text, vision=vision | {"initializer_range": 0.02})
    draw = random.Random(0)
    with open(folder / "train.jsonl", "w") as file:
        for number in range(rows):
            parts = []
            for index in range(draw.choice([1, 1, 1, 2])):
                path = folder / "images" / f"{number}-{index}.jpg"
                picture(*draw.choice(SIZES), seed=number).save(path)
                parts.append(("image", str(path)))
            question, answer = (" ".join(draw.choices(WORDS, k=draw.randint(2, most))) for most in (10, 20))
            print(json.dumps(row(*parts, question, answer=answer)), file=file)
    return model, folder / "train.jsonl"


class Collator:
    """Pads a batch of raw rows for the stock Trainer, and labels the answer and its end token."""

    def __init__(self, processor):
        self.processor = processor

    def __call__(self, rows):
        chats = [one["messages"] for one in rows]
        pictures = [
            fetch_image({"image": Image.open(part["image"]), "max_pixels": MAX_PIXELS})
            for chat in chats
            for part in chat[0]["content"]
            if part["type"] == "image"
        ]
        texts = [self.processor.apply_chat_template(chat) for chat in chats]
        batch = self.processor(text=texts, images=pictures, padding=True, padding_side="right", return_tensors="pt")
        labels = torch.full_like(batch["input_ids"], -100)
        for index, chat in enumerate(chats):
            end = int(batch["attention_mask"][index].sum()) - 1  # before the last line break
            start = end - len(self.processor.tokenizer.tokenize(chat[1]["content"][0]["text"])) - 1
            labels[index, start:end] = batch["input_ids"][index, start:end]
        return {**batch, "labels": labels}
