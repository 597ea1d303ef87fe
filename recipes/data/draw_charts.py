"""Draws the bar charts of the vision quickstart, and writes their questions: `python draw_charts.py`.

The answers are computed from the numbers that are drawn. No held-out chart is among the training charts.
"""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

SIDE = 512
TRAIN_CHARTS, TEST_CHARTS = 48, 32
TOPICS = {
    "Fruit sold": ["Apple", "Pear", "Plum", "Lime", "Mango", "Fig"],
    "Pets seen": ["Cat", "Dog", "Fish", "Bird", "Horse", "Frog"],
    "Visitors": ["Peru", "Japan", "Chile", "Italy", "Kenya", "India"],
    "Trips made": ["Bus", "Car", "Bike", "Train", "Boat", "Taxi"],
}
COLOURS = ["#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377"]


def draw(title, bars, colour):
    """No bar has its value written on it: that has to be read off the axis."""
    image = Image.new("RGB", (SIDE, SIDE), "white")
    pen = ImageDraw.Draw(image)
    font = ImageFont.load_default(24)
    left, floor, unit = 56, SIDE - 44, 7
    pen.text((SIDE / 2, 10), title, "black", font, anchor="mt")
    for value in range(0, 61, 10):
        pen.line((left, floor - value * unit, SIDE - 12, floor - value * unit), "#bbbbbb", 2)
        pen.text((left - 10, floor - value * unit), str(value), "black", font, anchor="rm")
    step = (SIDE - 12 - left) / len(bars)
    for index, (name, value) in enumerate(bars.items()):
        middle = left + step * (index + 0.5)
        pen.rectangle((middle - step * 0.3, floor - value * unit, middle + step * 0.3, floor), colour)
        pen.text((middle, floor + 30), name, "black", font, anchor="ms")
    return image.quantize(16, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)


def questions(bars, chance):
    names = list(bars)
    one, other = chance.sample(names, 2)
    return [
        (f"What is the value of {one}?", str(bars[one])),
        (f"Which bar reaches {bars[other]}?", other),
        ("How many bars are there?", str(len(bars))),
        ("Which bar is the shortest?", min(names, key=bars.get)),
    ]


def main(folder):
    chance = random.Random(0)
    (folder / "charts").mkdir(exist_ok=True)
    rows = []
    for number in range(TRAIN_CHARTS + TEST_CHARTS):
        title = chance.choice(list(TOPICS))
        names = chance.sample(TOPICS[title], chance.randint(2, 5))
        bars = dict(zip(names, chance.sample(range(10, 61, 10), len(names)), strict=True))
        path = f"charts/{number:03}.png"
        draw(title, bars, chance.choice(COLOURS)).save(folder / path, optimize=True)
        asked = questions(bars, chance)
        if number >= TRAIN_CHARTS:
            question, answer = asked[number % len(asked)]
            asked = [(question, answer)]
        # A training row asks every question, so that one pass through the tower serves four answers.
        chance.shuffle(asked)
        messages = []
        for question, answer in asked:
            messages.append({"role": "user", "content": question if messages else f"<image>{question}"})
            messages.append({"role": "assistant", "content": answer})
        rows.append(json.dumps({"image": path, "messages": messages}) + "\n")
    (folder / "charts-train.jsonl").write_text("".join(rows[:TRAIN_CHARTS]))
    (folder / "charts-test.jsonl").write_text("".join(rows[TRAIN_CHARTS:]))


if __name__ == "__main__":
    main(Path(__file__).parent)
