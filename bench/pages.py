"""Makes the manual's tables and charts from bench/results. Needs no GPU.

python -m bench.pages
"""

import pathlib

import numpy as np

from bench import neighborhood, peers, report, standings, timer, workloads

FOLDER = pathlib.Path(__file__).parents[1] / "docs" / "benchmarks"


def pages() -> dict[pathlib.Path, str]:
    found = {FOLDER / "standings.md": standings.page()}
    names = sorted(path.stem for path in report.RESULTS.glob("*.json"))
    return found | {FOLDER / f"{name}.md": report.page(name) for name in names}


def draw_standings(path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    shown = [x for x in standings.standings() if x.is_shown]
    calls, results = [x.label for x in shown], [x.results for x in shown]
    figure = Figure((11, 1 + 0.22 * len(calls)), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for part, panel in zip(timer.PASSES, panels, strict=True):
        found = {n: own[part] for n, own in enumerate(results) if part in own}
        ratios = np.array([result.speed_up for result in found.values()])
        colors = np.where(ratios < 1, "#d9822b", "#1f6fb2")
        panel.barh(list(found), ratios - 1, 0.7, left=1, color=colors)
        for n, result in found.items():
            label = f" {result.speed_up:.2f}x {result.peer.replace(peers.STAR, '*')}"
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
    figure = Figure((10, 5.5), layout="constrained")
    for part, panel in zip(timer.PASSES, figure.subplots(1, 2, sharey=True), strict=True):
        races: dict[str, list[float]] = {}
        for regime in workloads.AGAINST_NATTEN:
            races |= neighborhood.times_and_floors(record["rows"], regime, part)
        (ours, natten, floor), place = np.array([*races.values()]).T, np.arange(len(races))
        own = panel.barh(place - 0.2, ours / floor, 0.4, color="#1f6fb2", label="jax_na")
        panel.barh(place + 0.2, natten / floor, 0.4, color="#b8b8b8", label="NATTEN")
        panel.bar_label(
            own,
            [f"{x:.1f}x" + " (slower)" * bool(x < 1) for x in natten / ours],
            padding=2,
            fontsize=8,
        )
        panel.axvline(1, color="black", linewidth=1, linestyle="--", label="floor")
        panel.set(title=part.capitalize(), xlabel="Time over the floor; labels are speed-ups")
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
