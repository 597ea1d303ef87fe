"""`hf-fsdp2 recipes`."""

import json
import re

from ..recipe.yaml_file import bundled_recipes, nearest
from ..runtime.errors import UserError


def run(name: str | None) -> int:
    recipes = bundled_recipes()
    if name is None:
        for each, path in recipes.items():
            print(f"{each:<26}{path.read_text().splitlines()[0].removeprefix('# ')}")
    elif name in recipes:
        path = recipes[name]
        # The copy will lie elsewhere, so it gets the whole path of bundled data.
        print(re.sub(r"(?<=: )data/\S+", lambda file: json.dumps(str(path.parent / file[0])), path.read_text()), end="")
    else:
        raise UserError(f"There is no bundled recipe {name}.{nearest(name, recipes)}")
    return 0
