"""Makes the manual's tables and charts from bench/results. Needs no GPU.

python -m bench.pages
"""

import importlib
import pathlib

import numpy as np

from bench import neighborhood, report, standings, timer, workloads

FOLDER = pathlib.Path(__file__).parents[1] / "docs" / "benchmarks"


def pages() -> dict[pathlib.Path, str]:
    found = {FOLDER / "standings.md": standings.page()}
    for path in sorted(report.RESULTS.glob("*.json")):
        tables = importlib.import_module(f"bench.{path.stem}").tables
        found[FOLDER / f"{path.stem}.md"] = report.page(path.stem, report.saved(path.stem), tables)
    return found


def draw_standings(path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    calls, results = zip(*standings.standings(), strict=True)
    figure = Figure((11, 1 + 0.3 * len(calls)), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for part, panel in zip(timer.PASSES, panels, strict=True):
        found = {n: own[part] for n, own in enumerate(results) if part in own}
        ratios = np.array([result.speed_up for result in found.values()])
        colors = np.where(ratios < 1, "#d9822b", "#1f6fb2")
        panel.barh(list(found), ratios - 1, 0.7, left=1, color=colors)
        for n, result in found.items():
            label = f" {result.speed_up:.2f}x {result.peer}"
            panel.text(max(result.speed_up, 1), n, label, va="center", fontsize=8)
        panel.axvline(1, color="black", linewidth=1)
        panel.set(title=part.capitalize(), xscale="log", xlim=(0.22, 110))
        panel.set_xticks([0.25, 0.5, 1, 2, 4, 8, 16], ["1/4", "1/2", "1", "2", "4", "8", "16"])
        panel.set(yticks=range(len(calls)), yticklabels=calls, ylim=(len(calls) - 0.4, -0.6))
        panel.minorticks_off()
    card = report.saved("neighborhood")["card"]
    figure.suptitle(f"jax_na's speed over its fastest peer's, on an {card}; orange marks a loss")
    figure.savefig(path, dpi=90)


def draw_floors(path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    record = report.saved("neighborhood")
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
    draw_standings(FOLDER / "standings.png")
    draw_floors(FOLDER / "chart.png")
