"""The `hf-fsdp2` command. It imports a command's module, and so torch, only when it runs it."""

import argparse
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.metadata import version
from typing import Any

from .runtime import failures, launch, output, signals
from .runtime.errors import Stopped, UserError

_ON_A_RECIPE = {
    "plan": ("will it fit?", ("fit", "json")),
    "inspect": ("what will the model see and learn?", ("limit", "json")),
    "prepare": ("download and tokenise, with no GPU", ()),
    "check": ("prove this machine or cluster before a long run", ("nproc", "json")),
    "train": ("train, or go on from the last checkpoint", ("nproc",)),
    "evaluate": ("answer and score data.eval with model.name", ("nproc", "json")),
}
# The faults of standard output that are no failure. A run goes on without its log, and the JSON of `evaluate` is
# its result. The other commands only print there, for a reader that may have had enough, such as `| head`.
_HARMLESS: dict[str, output.Faults] = {"train": OSError, "evaluate": (), "check": ()}


def _count(text: str, least: int = 1) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
    return int(text)


_FLAGS: dict[str, dict[str, Any]] = {
    "fit": {"action": "store_true", "help": "find the fastest settings that fit"},
    "json": {"action": "store_true", "help": "print only JSON on standard output"},
    "limit": {"type": partial(_count, least=0), "metavar": "N", "help": "show N examples, or with 0 the summary alone"},
    "nproc": {"type": _count, "metavar": "N", "help": "ranks to start here (default: the visible GPUs, or 1)"},
}


class _Version(argparse.Action):
    """It looks only when asked, since a checkout that is not installed has no version."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"{parser.prog} {version('hf-fsdp2-trainer')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hf-fsdp2", description="Fine-tune Hugging Face models on PyTorch FSDP2.")
    parser.add_argument("--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="print the version")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    recipes = commands.add_parser("recipes", help="list the bundled recipes, or print one")
    recipes.add_argument("name", nargs="?", metavar="NAME")
    for name, (purpose, flags) in _ON_A_RECIPE.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        optional: dict[str, Any] = {"nargs": "?"} if name == "check" else {}
        command.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a bundled recipe's name", **optional)
        command.add_argument(
            "overrides", nargs="*", default=[], metavar="key=value", help="such as training.max_steps=10"
        )
        for flag in flags:
            command.add_argument(f"--{flag}", **_FLAGS[flag])
    export = commands.add_parser("export", help="a checkpoint or adapter to a Hugging Face folder")
    export.add_argument("source", metavar="SOURCE", help="a checkpoint or an adapter's folder")
    export.add_argument("out", metavar="OUT", help="the folder to write")
    export.add_argument("--merge", action="store_true", help="fold LoRA into the base weights")
    export.add_argument("--dtype", metavar="D", help="such as bfloat16 (default: the base model's)")
    report = commands.add_parser("report", help="one HTML page with the curves of one or more runs")
    report.add_argument("runs", nargs="+", metavar="RUN", help="a run's output folder")
    report.add_argument("--out", default="report.html", metavar="FILE", help="the page to write (default: %(default)s)")
    other = commands.add_parser("import", help="print a LLaMA-Factory or Axolotl file as a recipe")
    other.add_argument("config", metavar="CONFIG", help="their YAML or JSON file")
    return parser


def _run(arguments: list[str]) -> int:
    parser = _parser()
    parsed, rest = parser.parse_known_args(arguments)  # overrides may also follow a flag
    options = vars(parsed)
    name = options.pop("command")
    if rest and (name not in _ON_A_RECIPE or any(item.startswith("-") for item in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if name not in _ON_A_RECIPE:
        return import_module(f".commands.{'import_config' if name == 'import' else name}", __package__).run(**options)

    from .recipe.loading import load_recipe
    from .recipe.no_recipe import without_file

    words = [word for word in (options.pop("recipe"), *options.pop("overrides"), *rest) if word is not None]
    if name == "check" and (not words or ("=" in words[0] and not os.path.isfile(words[0]))):
        recipe = without_file(words)
    else:
        recipe = load_recipe(words[0], words[1:])
    if "nproc" in options:
        count = options.pop("nproc")
        if not launch.is_launched():
            from .runtime.devices import gpu_count

            gpus = 0 if recipe.training.get("use_cpu") else gpu_count()
            if max(count or 1, gpus) > 1:
                return launch.launch(arguments, count or gpus)
        elif count and count != int(os.environ.get("LOCAL_WORLD_SIZE", count)):
            raise UserError(f"--nproc {count} is not what the launcher started. Under a launcher, leave it out.")
    recipe.training_values()
    recipe.peft_config()
    return import_module(f".commands.{name}", __package__).run(recipe, **options)


def run(arguments: Sequence[str]) -> int:
    """The command's exit code."""
    command = arguments[0] if arguments else ""
    try:
        with output.lossy(_HARMLESS.get(command, BrokenPipeError)), failures.naming_lost_peers():
            return _run(list(arguments))
    except (Stopped, KeyboardInterrupt):
        return Stopped.exit_code if command == "train" else 1
    except Exception as error:
        return failures.report(error)


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if "train" in arguments[:1]:
        signals.exit_on_signal()
    code = run(arguments)
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_initialized():
        if code not in (0, Stopped.exit_code):
            os._exit(code)  # an orderly shutdown would wait for ranks that are stuck in a collective
        distributed.destroy_process_group()
    sys.exit(code)


if __name__ == "__main__":
    main()
