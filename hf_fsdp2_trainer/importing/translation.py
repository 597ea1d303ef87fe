"""From a peer's file to a recipe's text."""

import copy
import io
import json
import os
import textwrap
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from ..data.read.sources import checked_source
from ..recipe import yaml_file
from ..recipe.loading import recipe_from
from ..recipe.other_trainers import PEERS
from ..runtime.console import printable
from ..runtime.errors import UserError
from . import axolotl, llama_factory
from .draft import Draft, PeerKeys

_TRANSLATORS = {"LLaMA-Factory": llama_factory.translate, "Axolotl": axolotl.translate}
_ORDER = ("model", "lora", "objective", "data", "sharding", "training", "early_stopping")
_WIDTH = 118
_SWITCHES = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}


def recipe_text(name: str) -> str:
    path = Path(name).expanduser()
    if not os.path.isfile(path):
        raise UserError(f"There is no file {name}. Name a LLaMA-Factory or Axolotl config.")
    values = yaml_file.parse(path)
    values = dict(map(_as_peers_read, values.items())) if isinstance(values, dict) else {}
    peer = _peer_of(path, values)
    draft = Draft(path)
    _TRANSLATORS[peer](PeerKeys(draft, values))
    recipe = {section: draft.recipe[section] for section in _ORDER if section in draft.recipe}
    _check(recipe, path)
    return _comments(draft, peer) + _as_yaml(recipe)


def _as_peers_read(item: tuple[Any, Any]) -> tuple[str, Any]:
    """They read YAML 1.1, in which `no` and `off` are false. Only a strategy is really called "no"."""
    key, value = str(item[0]).strip().lower(), item[1]
    is_word = isinstance(value, str) and not key.endswith("strategy")
    return key, _SWITCHES.get(value.lower(), value) if is_word else value


def _peer_of(path: Path, values: dict[str, Any]) -> str:
    if len(found := [peer for key, peer in PEERS.items() if key in values]) == 1:
        return found[0]
    if isinstance(values.get("model"), dict) and "data" in values:
        raise UserError(f"{path} is a recipe already. Run it with `hf-fsdp2 train`.")
    raise UserError(
        f"{path} is not a config of a known kind. LLaMA-Factory's has model_name_or_path, and Axolotl's has "
        f"base_model. This one has {'both' if found else 'neither'}."
    )


def _check(recipe: dict[str, Any], path: Path) -> None:
    """What is printed is what a recipe may hold."""
    try:
        loaded = recipe_from(copy.deepcopy(recipe), path)
        loaded.training_values()
        loaded.peft_config()
        for side in ("train", "eval"):
            for source in sources if isinstance(sources := recipe["data"].get(side), list) else ():
                checked_source(source, f"data.{side}")
    except UserError as error:
        raise UserError(f"{path} gives a recipe that can't be used: {str(error).removeprefix(f'{path}: ')}") from None


def _comments(draft: Draft, peer: str) -> str:
    parts = {
        "Changed:": draft.changed,
        "Dropped:": draft.dropped,
        "Dropped, as they are empty or off:": [", ".join(draft.unset)] * bool(draft.unset),
        "Renamed:": draft.renamed,
    }
    lines = _wrapped(f"From {peer}'s {draft.path.name}. See what the model will learn with `hf-fsdp2 inspect`.", "# ")
    for heading, notes in parts.items():
        if notes:
            lines += ["#", f"# {heading}", *(line for note in dict.fromkeys(notes) for line in _wrapped(note, "#   "))]
    return "\n".join(lines) + "\n\n"


def _wrapped(note: str, indent: str) -> list[str]:
    """Nothing in a user's key or value can end the comment."""
    text = printable(note).encode("ascii", "backslashreplace").decode()
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=f"{indent}  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _as_yaml(recipe: dict[str, Any]) -> str:
    yaml, text = YAML(pure=True), io.StringIO()
    # ASCII stays the same through any terminal's encoding.
    yaml.default_flow_style, yaml.allow_unicode, yaml.width = False, False, 1 << 20
    yaml.indent(sequence=4, offset=2)
    # With no aliases, through which an override of one source would change another.
    yaml.dump(json.loads(json.dumps(recipe, default=str)), text)
    return text.getvalue()
