import errno
import os

import pytest
import torch.distributed as dist

from tests.data.support import prepare, refusal, tokens_of
from tests.ranks import run_ranks
from tests.tiny import chats, write_jsonl


def flip(path):
    content = bytearray(path.read_bytes() or b"0")
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def cut(path):
    path.write_bytes(path.read_bytes()[:-1] or b"0")


@pytest.mark.parametrize("damage", [flip, cut, os.remove])
def test_any_damaged_file_is_noticed_and_made_again(damage, tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", chats(20))

    def result():
        prepared = prepare(path, eval=0.2, cache_dir=tmp_path / "cache")
        return tokens_of(prepared.train), prepared.eval.prompt(0).question, prepared.train.fingerprint

    wanted = result()
    for file in sorted(tmp_path.glob("cache/*/*")):
        damage(file)
        assert result() == wanted == result()
        assert capsys.readouterr().err.count("is damaged") == 1, file.name


def test_a_damaged_copy_on_another_node_is_sent_again(tmp_path, capfd):
    path = write_jsonl(tmp_path / "a.jsonl", chats(20))

    def work():
        dist.init_process_group("gloo")
        node = tmp_path / ("first" if dist.get_rank() == 0 else "second")
        prepare(path, cache_dir=node)
        dist.barrier()
        if dist.get_rank() == 1:
            flip(next(node.glob("*/ids.bin")))
        return tokens_of(prepare(path, cache_dir=node).train)

    assert run_ranks(3, work) == [tokens_of(prepare(path).train)] * 3
    assert capfd.readouterr().err.count("is damaged, so it is sent again") == 1


def test_a_disk_that_fills_at_the_last_write_gives_a_message(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert "can't be written: No space left" in refusal(chats(3), cache_dir=tmp_path)
    assert not list(tmp_path.iterdir())
