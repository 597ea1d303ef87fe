"""Writes order-pairs-train.jsonl and order-pairs-test.jsonl from the quickstart's orders, beside this file."""

import json
import random
from pathlib import Path

from write_orders import CITIES, COLOURS, ITEMS

VALUES = {"item": ITEMS, "colour": COLOURS, "count": range(2, 41), "city": CITIES}
CHATTY = [
    "Of course! I will send {count} {colour} {item}s to {city} right away.",
    "Thank you for your order of {count} {item}s in {colour}. They are on their way to {city}.",
]


def mistaken(order, draw):
    key = draw.choice(list(VALUES))
    return json.dumps(order | {key: draw.choice([value for value in VALUES[key] if value != order[key]])})


def chatty(order, draw):
    return draw.choice(CHATTY).format(**order)


def write(side, orders, faults, draw):
    lines = Path(__file__).with_name(f"orders-{side}.jsonl").read_text().splitlines()[:orders]
    with Path(__file__).with_name(f"order-pairs-{side}.jsonl").open("w") as file:
        for number, row in enumerate(map(json.loads, lines)):
            for fault in faults(number):
                rejected = fault(json.loads(row["completion"]), draw)
                print(
                    json.dumps({"prompt": row["prompt"], "chosen": row["completion"], "rejected": rejected}), file=file
                )


if __name__ == "__main__":
    draw = random.Random(0)
    write("train", 64, lambda number: [mistaken if number % 4 else chatty], draw)
    write("test", 16, lambda _: [mistaken, chatty], draw)
