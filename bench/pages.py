"""Makes the manual's tables and its chart from bench/results. Needs no GPU.

python -m bench.pages
"""

import importlib
import json
import pathlib

import numpy as np

from bench import neighborhood, report, timer, workloads

FOLDER = pathlib.Path(__file__).parents[1] / "docs" / "benchmarks"


def pages() -> dict[pathlib.Path, str]:
    found = {}
    for path in sorted(report.RESULTS.glob("*.json")):
        tables = importlib.import_module(f"bench.{path.stem}").tables
        found[FOLDER / f"{path.stem}.md"] = report.page(
            path.stem, json.loads(path.read_text()), tables
        )
    return found


def draw_chart(path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    record = json.loads((report.RESULTS / "neighborhood.json").read_text())
    races: dict[str, list[neighborhood.Race]] = {}
    for regime in workloads.AGAINST_NATTEN:
        races |= neighborhood.races(record["rows"], regime)
    figure, place = Figure((10, 5.5), layout="constrained"), np.arange(len(races))
    for n, panel in enumerate(figure.subplots(1, 2, sharey=True)):
        ours, natten, floor = np.array([both[n] for both in races.values()]).T
        own = panel.barh(place - 0.2, ours / floor, 0.4, color="#1f6fb2", label="jax_na")
        panel.barh(place + 0.2, natten / floor, 0.4, color="#b8b8b8", label="NATTEN")
        panel.bar_label(
            own,
            [f"{x:.1f}x" + " (slower)" * bool(x < 1) for x in natten / ours],
            padding=2,
            fontsize=8,
        )
        panel.axvline(1, color="black", linewidth=1, linestyle="--", label="floor")
        panel.set(
            title=timer.PASSES[n].capitalize(), xlabel="Time over the floor; labels are speed-ups"
        )
        panel.set(yticks=place, yticklabels=list(races), ylim=(len(races) - 0.4, -0.6))
    panel.legend(loc="lower right")
    figure.suptitle(f"Neighborhood attention on an {record['card']}; shorter is faster")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for page, text in pages().items():
        page.write_text(text)
    draw_chart(FOLDER / "chart.png")
