"""The guides, word for word. Folders with the names of their Hub models hold a tiny one."""

import json
import re
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_fsdp2_trainer import cli
from hf_fsdp2_trainer.step.runner import StepRunner
from tests import tiny
from tests.docs.pages import ROOT, Reader

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "meta-llama/Llama-3.3-70B-Instruct"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """With whole words as tokens, since answers of single bytes take long to generate."""
    folder = tmp_path_factory.mktemp("models")
    data = ROOT / "recipes" / "data"
    texts = [path.read_text() for path in [data / "orders-train.jsonl", *sorted(data.glob("tools/*"))]]
    words = tiny.byte_tokenizer()
    words.backend_tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
    words = words.train_new_from_iterator(texts, 600, show_progress=False)
    ids = {"eos_token_id": words.eos_token_id, "pad_token_id": words.pad_token_id}
    for name in (SMALL, LARGE):
        tiny.save_model(folder / name, vocab_size=len(words), max_position_embeddings=4096, **ids)
        words.save_pretrained(folder / name)
    return folder


@pytest.fixture
def reader(models, tmp_path, capfd):
    shutil.copytree(models, tmp_path, dirs_exist_ok=True)
    for name in ("recipes", "configs"):
        (tmp_path / name).symlink_to(ROOT / name)
    shutil.copy(ROOT / "recipes" / "data" / "orders-train.jsonl", tmp_path / "chats.jsonl")
    return Reader(tmp_path, capfd)


def logged(run, key):
    return {line["step"]: line[key] for line in tiny.read_jsonl(run / "metrics.jsonl") if key in line}


def assert_merged(reader, adapter, merged):
    def logits():
        ids = torch.arange(len(AutoTokenizer.from_pretrained(merged)))[None, -20:]
        models = AutoPeftModelForCausalLM.from_pretrained(adapter), AutoModelForCausalLM.from_pretrained(merged)
        return [model(ids).logits.detach() for model in models]

    torch.testing.assert_close(*reader.run(0, logits)[0], atol=1e-4, rtol=1e-4)


def test_own_chats_and_serving(reader):
    reader.follow("own-chats.md")
    run = reader.folder / "out" / "chats"
    assert list(logged(run, "loss")) == list(range(1, 19))
    before, after = (tiny.read_jsonl(run / name) for name in ("predictions-1.jsonl", "predictions.jsonl"))
    assert [line["model"] for line in before + after] == [SMALL] * 16 + ["out/chats"] * 16
    assert "<svg" in (reader.folder / "report.html").read_text()

    reader.follow("serving.md")
    assert_merged(reader, "out/chats", "out/merged")
    assert (reader.folder / "out" / "step-10" / "config.json").is_file()
    merged, request, adapter = reader.not_run
    assert all((reader.folder / words[1] / "config.json").is_file() for words in (merged, adapter))
    name, path = adapter[-1].split("=")
    assert json.loads(request[-1])["model"] == merged[-1] == name
    rank = json.loads((reader.folder / path / "adapter_config.json").read_text())["r"]
    assert rank == int(adapter[adapter.index("--max-lora-rank") + 1])


def test_tool_calls(reader):
    reader.follow("tool-calls.md")
    assert reader.printed.count("drops tool calls") == 1  # only with the model's own template
    for name in ("tools", "tools-slow"):
        run = reader.folder / "out" / name
        scores = logged(run, "eval_calls_tool_call_match")
        assert list(scores) == list(logged(run, "eval_talk_exact_match")) == list(logged(run, "eval_talk_loss"))
        assert max(scores) == max(scores, key=scores.get) + 2 * 6  # two evaluations after the best
    page = (reader.folder / "compare.html").read_text()
    assert all(text in page for text in ("tools-slow", "training.learning_rate", "tool_call_match"))
    answers = tiny.read_jsonl(reader.folder / "out" / "tools" / "predictions.jsonl")
    calls = [line for line in answers if line["tool_call_match"] is not None]
    assert (len(answers), len(calls)) == (20, 8)
    assert all(line["tag"] == "calls" and line["references"][0].startswith("<tool_call>{") for line in calls)
    tokenizer = AutoTokenizer.from_pretrained(reader.folder / "out" / "assistant")
    assert tokenizer.tokenize("<tool_call></tool_call>") == ["<tool_call>", "</tool_call>"]
    assert tokenizer.chat_template == (reader.folder / "tools.jinja").read_text()
    assert_merged(reader, "out/tools", "out/assistant")


def test_slurm(reader):
    reader.follow("slurm.md")
    one, two = (logged(reader.folder / "out" / name, "loss") for name in ("one", "two"))
    assert len(one) == 4
    assert two == pytest.approx(one, rel=1e-5)
    assert all(re.search(f"^{line}", reader.printed, re.MULTILINE) for line in ("Checkpoint", "Speed"))
    assert (reader.folder / "out" / "large" / "model.safetensors").is_file()


def test_troubleshooting(reader):
    def run_out_of_memory():
        steps, stock = iter(range(1, 19)), StepRunner.train

        def train(self, step):
            if next(steps) == 17:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return stock(self, step)

        StepRunner.train = train
        return cli.run(["train", "chats.yaml"])

    reader.write_files("own-chats.md")
    assert reader.run(0, run_out_of_memory) == [1]
    run = reader.folder / "out" / "chats"
    first = logged(run, "learning_rate")
    reader.follow("troubleshooting.md")
    rates = logged(run, "learning_rate")
    assert list(rates) == list(range(1, 19))
    assert (rates[10], rates[11]) == pytest.approx((first[10], 0.3 * first[11]))
    assert (run / "_superseded-checkpoint-18").is_dir()
