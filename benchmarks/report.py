"""The results as Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence

from benchmarks.race import Figures


def tables(machine: str, medians: Mapping[str, Mapping[str, Figures]]) -> str:
    sections = [machine]
    for suite, contenders in medians.items():
        names = list(dict.fromkeys(name for figures in contenders.values() for name in figures))
        rows = ([who, *(_number(f[n]) if n in f else "" for n in names)] for who, f in contenders.items())
        sections.append(_table([suite, *names], rows))
    return "\n\n".join(sections) + "\n"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = [header, *rows]
    widths = [max(3, *(len(row[at]) for row in cells)) for at in range(len(header))]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.4g}"
