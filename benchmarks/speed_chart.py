"""Draws docs/speed.svg from the table that `speed.py` printed, as it stands in docs/performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
TRAINERS = {"ours": "C0", "Trainer": "0.45"}


def read_speeds():
    """For each case and trainer: the median tokens/s, the lowest and the highest."""
    table = PAGE.read_text().split("<!-- speed:start -->")[1].split("<!-- speed:end -->")[0]
    cases = {}
    for line in table.strip().splitlines()[2:]:
        work, trainer, _, speeds, _ = (cell.strip() for cell in line.strip("|").split("|"))
        words = speeds.replace(",", "").replace("(", "").replace(")", "").split()
        cases.setdefault(work, {})[trainer] = [float(word) for word in words if word != "to"]
    return cases


def draw(cases, path):
    plt.rcParams.update({"svg.hashsalt": "speed", "svg.fonttype": "none"})
    figure, axes = plt.subplots(figsize=(8, 1.2 + 0.55 * len(cases)), layout="constrained")
    for row, speeds in enumerate(cases.values()):
        for place, (name, colour) in enumerate(TRAINERS.items()):
            median, low, high = (speed / speeds["Trainer"][0] for speed in speeds[name])
            spread = [[median - low], [high - median]]
            label = None if row else name
            bar = axes.barh(row + 0.36 * (place - 0.5), median, 0.36, xerr=spread, color=colour, label=label)
            axes.bar_label(bar, fmt="%.2f", padding=3, fontsize=8)
    axes.set_yticks(range(len(cases)), list(cases))
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set(xlabel="tokens/s over the stock Trainer's (median and range)", title="Measured on two CPU ranks")
    figure.legend(loc="outside lower center", ncols=len(TRAINERS), frameon=False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(read_speeds(), PAGE.with_name("speed.svg"))
