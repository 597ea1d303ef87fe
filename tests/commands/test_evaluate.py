import json

from hf_fsdp2_trainer import cli
from hf_fsdp2_trainer.reporting import predictions_file
from tests.commands.test_inspect_and_prepare import recipe
from tests.ranks import run_ranks
from tests.tiny import save_model


def test_a_disk_that_fills_loses_no_answer_and_no_earlier_file(tmp_path, capfd):
    loaded = recipe(tmp_path, save_model(tmp_path / "model"), [{"prompt": "Q", "completion": "A"}] * 3)
    (out := tmp_path / "out").mkdir()
    (out / "predictions.jsonl").write_text("earlier")

    def work():
        check = predictions_file.check_room
        predictions_file.check_room = lambda folder: (
            check(folder) or (folder / "predictions.new").symlink_to("/dev/full")
        )
        return cli.run(["evaluate", str(loaded.path), "data.eval=train.jsonl", f"training.output_dir={out}"])

    assert run_ranks(2, work) == [1, 1]
    said = capfd.readouterr().err
    assert "can't be written: No space left" in said and "Exact match" in said and "Traceback" not in said
    assert [json.loads(line)["question"] for line in said.splitlines() if line.startswith("{")] == ["Q"] * 3
    assert {path.name: path.read_text() for path in out.iterdir()} == {"predictions.jsonl": "earlier"}
