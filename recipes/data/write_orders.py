"""Writes orders-train.jsonl and orders-test.jsonl, the quickstart's made-up data, beside this file."""

import json
import random
from pathlib import Path

ITEMS = ["mug", "lamp", "chair", "notebook", "kettle", "towel", "helmet", "pillow", "candle", "basket"]
COLOURS = ["red", "blue", "green", "black", "white", "yellow", "grey", "orange"]
CITIES = ["Oslo", "Lima", "Cairo", "Tokyo", "Dublin", "Nairobi", "Perth", "Quebec", "Madrid", "Seoul"]
REQUESTS = [
    "Could you send {count} {colour} {item}s to {city}?",
    "Our {city} office needs {count} {item}s, in {colour}.",
    "I'd like {colour} {item}s, {count} of them. I live in {city}.",
    "Please ship to {city}: {count} {item}s. Make them {colour}.",
    "We ran out of {item}s in {city}. Order {count} {colour} ones.",
    "Hello from {city}! Do you have {count} {item}s in {colour}?",
]


def main():
    draw = random.Random(0)
    rows = {}
    while len(rows) < 176:
        order = {
            "item": draw.choice(ITEMS),
            "colour": draw.choice(COLOURS),
            "count": draw.randint(2, 40),
            "city": draw.choice(CITIES),
        }
        rows[draw.choice(REQUESTS).format(**order)] = json.dumps(order)
    lines = [json.dumps({"prompt": prompt, "completion": answer}) + "\n" for prompt, answer in rows.items()]
    Path(__file__).with_name("orders-train.jsonl").write_text("".join(lines[:160]))
    Path(__file__).with_name("orders-test.jsonl").write_text("".join(lines[160:]))


if __name__ == "__main__":
    main()
