"""Writes the made-up chats of docs/guides/tool-calls.md into tools/, beside this file."""

import itertools
import json
import random
from pathlib import Path

from write_orders import CITIES, ITEMS

WEATHER = ["What is the weather in {}?", "How warm is it in {}?", "I fly to {}. Do I need a coat?", "Is it cold in {}?"]
STOCK = ["How many {}s are left?", "Do we have any {}s?", "Count the {}s, please."]
SMALL_TALK = {
    "Thanks for the {}!": "You are welcome.",
    "I like my new {}.": "I am glad to hear it.",
}


def tool(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def chat(question, answer, *between):
    messages = [{"role": "user", "content": question}, *between, {"role": "assistant", "content": answer}]
    return {"tools": [tool("weather", "city"), tool("stock", "item")], "messages": messages}


def with_calls(name, argument, questions, values, answer, draw):
    rows = []
    for question, value in itertools.product(questions, values):
        call = {"type": "function", "function": {"name": name, "arguments": {argument: value}}}
        result = str(draw.randint(2, 35))
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}]
        rows.append(chat(question.format(value), answer.format(result), *turns))
    return draw.sample(rows, len(rows))


def main():
    draw = random.Random(0)
    weather = with_calls("weather", "city", WEATHER, CITIES, "It is {} degrees.", draw)
    stock = with_calls("stock", "item", STOCK, ITEMS, "We have {}.", draw)
    talk = [chat(said.format(item), reply) for item in ITEMS for said, reply in SMALL_TALK.items()]
    files = {"weather": weather[4:], "stock": stock[4:], "talk": talk[4:], "talk-test": talk[:4]}
    files["calls-test"] = list(itertools.chain(*zip(weather[:4], stock[:4], strict=True)))
    for name, rows in files.items():
        (Path(__file__).parent / "tools" / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
