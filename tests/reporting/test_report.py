"""`hf-fsdp2 report`, on folders as runs leave them. tests/commands/test_evaluation.py reports on a real run."""

import json
import math
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib.figure import Figure

from hf_fsdp2_trainer import cli
from hf_fsdp2_trainer.reporting import charts, tables
from hf_fsdp2_trainer.reporting.logged_run import read_runs
from tests.tiny import write_jsonl

HOSTILE = "</dd></svg><script>alert(1)</script><img src=http://example.invalid/a> $\\oops{$ {{ 7 * 7 }} &amp;"


def write_run(folder, steps=6, rate=1e-4, lora=None, finished=True, answer="four"):
    folder.mkdir(parents=True)
    lines = []
    for step in range(1, steps + 1):
        speed = {"tokens": 100, "tokens_per_second": 900.0 + step % 7, "peak_memory_bytes": 3 * 2**30}
        lines.append({"step": step, "loss": 4 / step, "grad_norm": 1 / step, "learning_rate": rate, **speed})
        if step % (steps // 3) == 0:
            said = [{"prompt": "Two and two?", "answer": f"{answer} at {step}", "reference": "4"}]
            lines.append({"step": step, "eval_maths_loss": 6 / step, "eval_maths_runtime": 1.0})
            lines.append({"step": step, "eval_loss": 12 / step, "eval_generations": said})
    write_jsonl(folder / "metrics.jsonl", lines)
    training = {"output_dir": str(folder), "learning_rate": rate, "seed": 42, "hub_token": f"secret {rate}"}
    recipe = {"model": {"name": "base"}, "data": {"train": "a.jsonl"}, "lora": lora, "training": training}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    run = {
        "model": {"name": "base"},
        "fixed": {"data.train": "9 examples"},
        "adjustable": {"training.learning_rate": rate},
    }
    (folder / "_run.json").write_text(json.dumps({"run": run, "finished": finished}))
    return str(folder)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.texts.append(data)


def test_two_runs_on_one_page_with_no_torch_and_no_network(tmp_path):
    first = write_run(tmp_path / "a" / "out")
    second = write_run(tmp_path / "b" / "out", steps=3, rate=3e-4, lora={"r": 8, "use_dora": False}, finished=False)
    with open(f"{second}/metrics.jsonl", "a") as file:
        file.write('{"step": 4, "lo')
    script = (
        "import sys; from hf_fsdp2_trainer import cli; assert not cli.run(sys.argv[1:]) and 'torch' not in sys.modules"
    )
    out = tmp_path / "new" / "page.html"
    done = subprocess.run([sys.executable, "-c", script, "report", first, second, "--out", out], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"line 10 is not whole" in done.stderr

    page = Page(out)
    titles = ["Training loss", "eval_maths_loss", "eval_loss", "Learning rate", "Gradient norm", "Tokens a second"]
    assert {*titles, "Peak memory (GiB)", "a/out", "b/out", "four at 2", "four at 6"} <= set(page.texts)
    assert page.tags.count("svg") == 7
    assert "four at 4" not in page.texts and "secret" not in out.read_text()
    assert all(value.startswith("#") for name, value in page.attributes if name in ("src", "href", "xlink:href"))
    ids = [value for name, value in page.attributes if name == "id"]
    assert len(ids) == len(set(ids))

    runs = read_runs([first, second])
    assert tables.settings(runs) == {"training.learning_rate": ["0.0001", "0.0003"], "lora.r": ["–", "8"]}
    assert tables.summary(runs) == {
        "Status": ["finished", "not finished"],
        "Last step logged": ["6", "3"],
        "Tokens": ["600", "300"],
        "Last loss": ["0.6667", "1.333"],
        "Last eval_maths_loss": ["1", "2"],
        "Last eval_loss": ["2", "4"],
    }
    (tmp_path / "b" / "out" / "recipe.yaml").unlink()  # as a run from Python leaves it
    assert tables.settings(read_runs([first, second])) == {"training.learning_rate": ["0.0001", "0.0003"]}


def test_a_setting_that_is_zero_or_off_differs_from_none(tmp_path):
    for name, seed, config in (("a", None, {}), ("b", 0, {"tie_word_embeddings": False})):
        write_run(tmp_path / name)
        recipe = {"model": {"config": config}, "training": {"data_seed": seed}}
        (tmp_path / name / "recipe.yaml").write_text(json.dumps(recipe))
    assert tables.settings(read_runs([str(tmp_path / "a"), str(tmp_path / "b")])) == {
        "training.data_seed": ["–", "0"],
        "model.config.tie_word_embeddings": ["–", "false"],
    }


def test_users_text_stays_text(tmp_path):
    folder = tmp_path / "<b>$\\x{$"
    folder.mkdir()
    said = [{"prompt": HOSTILE, "answer": "\x1b[2J\u202e\ud800", "reference": "x" * 5000}]
    write_jsonl(folder / "metrics.jsonl", [{"step": 0, f"eval_{HOSTILE}": 1.0, "eval_generations": said}])
    write_jsonl(folder / "predictions.jsonl", [{"prediction": HOSTILE, "tag": HOSTILE, HOSTILE: 1}])
    (folder / "recipe.yaml").write_text(json.dumps({"model": {"name": HOSTILE}}))
    assert cli.run(["report", str(folder), "--out", str(tmp_path / "page.html")]) == 0
    page = Page(tmp_path / "page.html")
    assert not {"script", "img", "b"} & set(page.tags)
    assert page.texts.count(HOSTILE) == 4
    assert {folder.name, "\\x1b[2J\\u202e\\ud800", "x" * 2000 + " (... 3,000 more characters)"} <= set(page.texts)


def test_a_long_curve_keeps_its_means_and_its_spikes():
    values = np.tile([1.0, 3.0], 5000)
    values[7001], values[:50] = 99, math.nan
    axes = Figure().add_subplot()
    charts._plot(axes, np.arange(1, 10001), values, 50, "red", "solid")
    steps, means = axes.lines[0].get_data()
    assert (len(steps), steps[-1], means[-1], axes.dataLim.y1) == (200, 10000, 2, 99)
    assert math.isnan(means[0]) and means[140] == pytest.approx(2 + 96 / 50)


def test_a_run_with_no_step_yet_and_one_that_was_only_evaluated(tmp_path):
    (tmp_path / "new").mkdir()
    (tmp_path / "new" / "metrics.jsonl").touch()
    (tmp_path / "base").mkdir()
    for name, rights in {
        "predictions-10": [1],
        "predictions-2": [0],
        "predictions": [True, False, False, False],
    }.items():
        write_jsonl(
            tmp_path / "base" / f"{name}.jsonl", [{"prediction": "a", "turn": 1, "right": one} for one in rights]
        )
    folders = [str(tmp_path / "new"), str(tmp_path / "base")]
    assert cli.run(["report", *folders, "--out", str(tmp_path / "page.html")]) == 0
    assert "No step has been logged." in Page(tmp_path / "page.html").texts
    assert [each[1:] for each in tables.scores(read_runs(folders))] == [
        ("predictions-2.jsonl", 1, {"right": "0"}),
        ("predictions-10.jsonl", 1, {"right": "1"}),
        ("predictions.jsonl", 4, {"right": "0.25"}),
    ]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("nowhere", "There is no folder nowhere"),
        ("runs", "runs is not a run's folder: it has no metrics.jsonl. Did you mean runs/a?"),
        ("runs/a/metrics.jsonl", "Did you mean runs/a?"),
        ("runs/a damaged", "metrics.jsonl, line 2 is not a UTF-8 JSON object"),
        ("runs/a --out runs/a/metrics.jsonl", "would replace runs/a/metrics.jsonl"),
        ("runs/a --out runs", "runs can't be written"),
    ],
)
def test_bad_input(tmp_path, monkeypatch, capfd, arguments, said):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(charts, "draw", lambda runs: [])
    write_run(tmp_path / "runs" / "a")
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged" / "metrics.jsonl").write_text('{"step": 1}\n[]\n')
    assert cli.run(["report", *arguments.split()]) == 2
    assert said in capfd.readouterr().err
    assert not (tmp_path / "report.html").exists()
