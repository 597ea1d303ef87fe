"""`hf-fsdp2 plan`, each time in a process of its own, since it makes a process group."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout

import hf_fsdp2_trainer.commands.plan  # noqa: F401  (imported once here, not once in each process)
from hf_fsdp2_trainer import cli
from tests.ranks import run_ranks


def plan(*arguments):
    """The exit code, standard output and standard error."""

    def work():
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
            return cli.run(["plan", *map(str, arguments)]), out.getvalue(), err.getvalue()

    return run_ranks(0, work)[0]


def plan_json(*arguments):
    code, out, err = plan(*arguments, "--json")
    assert out, err
    result = json.loads(out)
    assert code == (0 if result["fits"] else 1)
    return result
