"""Measures a rank's activation memory for one long example, on real CPU ranks, and holds the planner against it.

    python benchmarks/context_memory.py

Rewrites a table in docs/long-context.md. Needs glibc and cc, and takes about two minutes on two cores.
Exits with 1 if the planner is over 5% off, or if a group of N leaves a rank over 1.15 / N of the activations.
"""

import sys

from plan_tables import ROOT, rewrite, table

sys.path.insert(0, str(ROOT))

from tests.planning.reality import Case, compare

TOKENS = 2048
RUNS = [(1, None), (2, None), (4, None), (1, 128), (4, 128)]
"""The ranks in the group, and `mlp_chunk_tokens`."""


def case(ranks, tokens, chunk=None):
    settings = [f"sharding.context_parallel={ranks}", f"sharding.mlp_chunk_tokens={chunk or 'null'}"]
    settings += [f"data.max_length={tokens}", "data.batch_size=2", "training.max_steps=2"]
    return Case("text", ranks, "full", "fp32", more=tuple(settings))


def mib(count):
    return f"{count / 2**20:.1f} MiB"


if __name__ == "__main__":
    # What a run holds with next to no tokens is its weights, gradients, states and gathered blocks.
    empty = {ranks: case(ranks, 16) for ranks, _ in RUNS}
    peaks = compare([*empty.values(), *(case(ranks, TOKENS, chunk) for ranks, chunk in RUNS)])
    rows, whole, met = [], None, True
    for ranks, chunk in RUNS:
        planned, measured = peaks[case(ranks, TOKENS, chunk)]
        activations = measured - peaks[empty[ranks]][1]
        whole = whole or activations
        error, share = planned / measured - 1, activations / whole
        met = met and abs(error) <= 0.05 and share <= 1.15 / ranks
        rows.append(
            [ranks, chunk or "", mib(activations), f"{share:.2f}", mib(measured), mib(planned), f"{error:+.1%}"]
        )
    header = ["`context_parallel`", "`mlp_chunk_tokens`", "Activations", "Share", "Peak", "Planned peak", "Error"]
    rewrite(ROOT / "docs" / "long-context.md", "measured", table(header, rows))
    sys.exit(not met)
