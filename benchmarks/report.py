"""The results as Markdown tables and a chart."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.targets import Medians, targets

_CHARTED = ("ladder", "training", "streaming", "extraction")


def tables(machine: str, found: Medians) -> str:
    held = [
        (t.what, _number(t.value), f">= {t.at_least}" if t.at_least else f"<= {t.at_most}", "" if t.met else "missed")
        for t in targets(found)
    ]
    sections = [machine, _table(["target", "measured", "wanted", ""], held)]
    for suite, contenders in found.items():
        names = list(dict.fromkeys(name for figures in contenders.values() for name in figures))
        rows = ([who, *(_number(f[n]) if n in f else "" for n in names)] for who, f in contenders.items())
        sections.append(_table([suite, *names], rows))
    return "\n\n".join(sections) + "\n"


def chart(machine: str, found: Medians, path: Path) -> None:
    speeds = {s: {who: f["speed"] for who, f in found[s].items() if "speed" in f} for s in _CHARTED if s in found}
    if not speeds:
        return
    heights = [len(bars) + 1 for bars in speeds.values()]
    figure = Figure((9, 1 + 0.33 * sum(heights)), layout="constrained")
    figure.suptitle(f"Samples a second: {machine}", fontsize=10)
    panels = figure.subplots(len(speeds), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (suite, bars) in zip(panels, speeds.items(), strict=True):
        colours = ["tab:blue" if who.startswith(("freshrank", "7", "records")) else "silver" for who in bars]
        axes.bar_label(axes.barh(list(bars), list(bars.values()), color=colours), fmt="{:,.0f}", padding=3)
        axes.set(xticks=[], xlim=(0, 1.12 * max(bars.values())))
        axes.set_title(suite, loc="left", fontweight="bold")
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = [header, *rows]
    widths = [max(3, *(len(row[at]) for row in cells)) for at in range(len(header))]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.4g}"
