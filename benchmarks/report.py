"""The results as Markdown tables and a chart."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import pygal

from benchmarks.targets import Medians, targets

_CHARTED = ("ladder", "training", "streaming", "extraction")


def tables(machine: str, medians: Medians) -> str:
    held = [
        (t.what, _number(t.value), f">= {t.at_least}" if t.at_least else f"<= {t.at_most}", "" if t.met else "missed")
        for t in targets(medians)
    ]
    sections = [machine, _table(["target", "measured", "wanted", ""], held)]
    for suite, contenders in medians.items():
        names = list(dict.fromkeys(name for figures in contenders.values() for name in figures))
        rows = ([who, *(_number(f[n]) if n in f else "" for n in names)] for who, f in contenders.items())
        sections.append(_table([suite, *names], rows))
    return "\n\n".join(sections) + "\n"


def chart(machine: str, medians: Medians, path: Path) -> None:
    """Draw each contender's speed as a share of the best in its suite, since the suites' speeds are far apart."""
    speeds = {s: {who: f["speed"] for who, f in medians[s].items() if "speed" in f} for s in _CHARTED if s in medians}
    bars = {
        f"{suite}: {who}": {
            "value": speed / max(contenders.values()),
            "color": "#1f66c1" if who.startswith(("freshrank", "7", "records")) else "silver",
            "formatter": lambda _, speed=speed: f"{speed:,.0f}",
        }
        for suite, contenders in speeds.items()
        for who, speed in contenders.items()
    }
    if not bars:
        return
    style = pygal.style.Style(
        background="white", font_family="sans-serif", label_font_size=12, value_font_size=12, title_font_size=13
    )
    plot = pygal.HorizontalBar(title=f"Samples a second: {machine}", width=900, height=80 + 26 * len(bars), style=style)
    plot.config(js=[], show_legend=False, show_y_labels=False, print_values=True, print_values_position="top")
    plot.config(range=(0, 1.15), x_labels=list(bars)[::-1], truncate_label=-1)
    plot.add("", list(bars.values())[::-1])
    plot.render_to_file(path)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = [header, *rows]
    widths = [max(3, *(len(row[at]) for row in cells)) for at in range(len(header))]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.4g}"
