import os
import subprocess
import sys

import pytest

from hf_fsdp2_trainer.runtime import console

TALKS = """
from rich.progress import Progress
from hf_fsdp2_trainer.runtime import console
console.say("a line")
with Progress(console=console.console) as bar:
    bar.update(bar.add_task("steps"), completed=5, refresh=True)
    console.warn("a long line " * 5000)
console.say("another")
print("saved")
raise SystemExit(75)
"""


@pytest.mark.parametrize("terminal", ["0", "1"])
@pytest.mark.parametrize("fault", ["closed pipe", "full disk"])
def test_output_that_cannot_be_written_stops_nothing_and_keeps_the_exit_code(fault, terminal):
    if fault == "closed pipe":
        reader, writer = os.pipe()
        os.close(reader)
    else:
        writer = os.open("/dev/full", os.O_WRONLY)
    env = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"} | {"TTY_COMPATIBLE": terminal}
    done = subprocess.run([sys.executable, "-c", TALKS], stdout=subprocess.PIPE, stderr=writer, env=env, check=False)
    os.close(writer)
    assert (done.returncode, done.stdout) == (75, b"saved\n")


def test_direction_controls_are_spelled_out_and_other_scripts_stay_readable(capsys):
    for code in (0x61C, 0x200E, 0x200F, *range(0x202A, 0x202F), *range(0x2066, 0x206A)):
        console.say(f"a{chr(code)}b")
        assert capsys.readouterr().err == f"a\\u{code:04x}b\n"
    readable = "مرحبا می\u200cخواهم שלום 👩\u200d👩\u200d👧 ❤\ufe0f\tend\n"
    assert console.printable(readable) == readable
    assert console.printable("\x1b[2J\r") == r"\x1b[2J\x0d"
