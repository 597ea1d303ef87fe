"""Sweep every causal architecture on two CPU ranks, and write the table in docs/models.md.

python benchmarks/model_table.py                          # all of them
python benchmarks/model_table.py --keep sweep.json        # only those that are not yet sound in that file
python benchmarks/model_table.py --keep sweep.json gemma2 # and this one again
"""

import argparse
import json
import os
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "CUDA_VISIBLE_DEVICES": ""}
sys.path.insert(0, str(Path(__file__).parents[1]))

import transformers
from plan_tables import ROOT, rewrite, table

from tests import architectures, sweep

AT_A_TIME = 25


def run(names, outcomes, keep):
    for start in range(0, len(names), AT_A_TIME):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["HF_ASSETS_CACHE"] = f"{folder}/cache"
            outcomes |= sweep.sweep(names[start : start + AT_A_TIME], Path(folder))
        if keep:
            keep.write_text(json.dumps(outcomes, indent=1))


def page(outcomes):
    groups = defaultdict(list)
    for name, (status, detail, _) in sorted(outcomes.items()):
        groups[sweep.SOUND.index(status), detail.replace(name, "TYPE")].append(f"`{name}`")
    rows = [[sweep.SOUND[status], why, ", ".join(names)] for (status, why), names in sorted(groups.items())]
    counts = Counter(outcome.status for outcome in outcomes.values())
    worst = max(outcome.gradient_error or 0 for outcome in outcomes.values())
    return (
        f"Of {len(outcomes)} model types in transformers {transformers.__version__}: "
        f"{', '.join(f'{counts[status]} {status}' for status in sweep.SOUND)}.\n"
        f"The largest error in any weight's gradient is {worst:.0e}.\n\n"
        + table(["Result", "Why", "Model types"], rows)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("again", nargs="*", help="model types to run, whatever the file says of them")
    parser.add_argument("--keep", type=Path, help="a JSON file of outcomes, to go on from and to add to")
    args = parser.parse_args()
    kept = json.loads(args.keep.read_text()) if args.keep and args.keep.exists() else {}
    outcomes = {name: sweep.Outcome(*each) for name, each in kept.items()}
    done = {name for name, each in outcomes.items() if each.status in sweep.SOUND} - set(args.again)
    run([name for name in architectures.ALL if name not in done], outcomes, args.keep)
    if unsound := [
        f"{name}: {one.status}, {one.detail}" for name, one in outcomes.items() if one[0] not in sweep.SOUND
    ]:
        raise SystemExit("\n".join(unsound))
    rewrite(ROOT / "docs" / "models.md", "architectures", page(outcomes))


if __name__ == "__main__":
    main()
