"""Follows a page as a reader would: writes its files, types its commands and runs its Python.

A block whose first line is a comment with a file's name is that file. A `text` block is output, which the page's
commands must have printed; `...` in it stands for anything. A command must succeed, unless its comment gives an
exit code.
"""

import os
import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path

from hf_fsdp2_trainer import cli
from tests.ranks import run_ranks

ROOT = Path(__file__).parents[2]
for command in ("evaluate", "export", "inspect", "plan", "report", "train"):  # once here, not once in each rank
    import_module(f"hf_fsdp2_trainer.commands.{command}")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


class Reader:
    def __init__(self, folder, capfd):
        self.folder, self.capfd = folder, capfd
        self.variables = {}
        self.printed = ""
        self.not_run = []
        """The commands that need a server."""

    def follow(self, name):
        page = blocks(ROOT / "docs" / "guides" / name)
        self.write_files(name)
        for language, text in page:
            if language == "sh":
                for line in text.replace("\\\n", "").splitlines():
                    self.type(line)
            elif language == "python":
                self.run(0, lambda text=text: exec(text, {}))
        for shown in (text for language, text in page if language == "text"):
            pattern = ".*".join(map(re.escape, shown.strip().split("...")))
            assert re.search(pattern, self.printed), f"{name} shows\n{shown}but the commands printed\n{self.printed}"

    def write_files(self, name):
        for _, text in blocks(ROOT / "docs" / "guides" / name):
            if named := re.match(r"(?:#|\{#-) (\w+\.\w+)\b", text):
                (self.folder / named[1]).write_text(text)

    def type(self, line):
        program, *words = shlex.split(line, comments=True)
        if expected := re.search(r"# exits with (\d+)", line):
            assert self.run(0, lambda: cli.run(words)) == [int(expected[1])]
        elif program == "hf-fsdp2":
            self.run(int(words[words.index("--nproc") + 1]) if "--nproc" in words else 0, lambda: cli.main(words))
        elif program == "sbatch":  # What the file starts. tests/checkpoint/test_stopping.py runs the file itself.
            script, *arguments = (word for word in words if not word.startswith("--"))
            assert (self.folder / script).is_file()
            self.run(2, lambda: cli.main(["train", *arguments]))
        elif program == "cp":
            shutil.copy(*(self.folder / word for word in words))
        elif program in ("vllm", "curl"):
            self.not_run.append(words)
        else:
            assert program == "export", line
            name, value = words[0].split("=")
            self.variables[name] = value

    def run(self, ranks, work):
        def in_folder():
            os.chdir(self.folder)
            os.environ.update(self.variables)
            return work()

        try:
            return run_ranks(ranks, in_folder)
        finally:
            self.printed += "".join(self.capfd.readouterr())
            (self.folder / "terminal.txt").write_text(self.printed)
