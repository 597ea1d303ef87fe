"""Draws docs/speed.svg from the table that `speed.py` printed, as it stands in docs/performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
TRAINERS = {"ours": "C0", "Trainer": "0.45", "SFTTrainer": "0.75"}


def read_speeds():
    """For each case and trainer: the median tokens/s and, of several runs, the lowest and highest."""
    table = PAGE.read_text().split("<!-- speed:start -->")[1].split("<!-- speed:end -->")[0]
    cases = {}
    for line in table.strip().splitlines()[2:]:
        work, trainer, micro_batch, speeds, *_ = (cell.strip() for cell in line.strip("|").split("|"))
        if trainer == "ours":  # a case's first row
            case = cases[f"{work}\n{micro_batch}"] = {}
        words = speeds.replace(",", "").replace("(", "").replace(")", "").split()
        case[trainer] = [float(word) for word in words if word != "to"]
    return cases


def draw(cases, path):
    plt.rcParams.update({"svg.hashsalt": "speed", "svg.fonttype": "none"})
    figure, axes = plt.subplots(figsize=(8, 1.2 + 0.55 * len(cases)), layout="constrained")
    for row, speeds in enumerate(cases.values()):
        peer = max(speeds[name][0] for name in speeds if name != "ours")
        for place, (name, colour) in enumerate(TRAINERS.items()):
            if name not in speeds:
                continue
            median, *extremes = (speed / peer for speed in speeds[name])
            low, high = extremes or (median, median)
            spread = [[median - low], [high - median]]
            bar = axes.barh(
                row + 0.27 * (place - 1), median, 0.27, xerr=spread, color=colour, label=None if row else name
            )
            axes.bar_label(bar, fmt="%.2f", padding=3, fontsize=8)
    axes.set_yticks(range(len(cases)), list(cases))
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set(xlabel="tokens/s over the faster peer's (median and range)", title="Measured on two CPU ranks")
    figure.legend(loc="outside lower center", ncols=len(TRAINERS), frameon=False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(read_speeds(), PAGE.with_name("speed.svg"))
