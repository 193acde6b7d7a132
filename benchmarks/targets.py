"""What the benchmarks are held to, as ratios of medians from one run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from benchmarks.race import Figures

# For each suite and contender.
Medians = Mapping[str, Mapping[str, Figures]]
RELEASE, HISTORY = ", the release", "two counters and a sequence"
_AGE_FIGURES = {
    "status_seconds": "`status`",
    "json_seconds": "`status --json`",
    "plan_seconds": "`plan`",
    "page_seconds": "the Models page",
    "bytes_a_run": "bytes stored for each run",
}


@dataclass(frozen=True)
class Target:
    what: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        return self.value >= self.at_least if self.at_least is not None else self.value <= (self.at_most or 0)


def targets(found: Medians) -> Iterator[Target]:
    """Yield the targets of the suites that were run."""
    if training := found.get("training"):
        yield from _training(training)
    if sizes := found.get("table_size"):
        slower = sizes["100,000 rows"]["speed"] / sizes["10 million rows"]["speed"]
        yield Target("a step's time, 10 million rows / 100,000", slower, at_most=1.5)
    if ladder := found.get("ladder"):
        ours, plain, gzip = (
            ladder[k] for k in ("7 one sparse table", "5 batch before map", "beside it: rung 5 with gzip")
        )
        yield Target("input alone / gzip Examples, batch before map", ours["input_speed"] / gzip["input_speed"], 5)
        yield Target("bytes / uncompressed Examples", ours["bytes"] / plain["bytes"], at_most=0.15)
        yield Target("bytes / gzip Examples", ours["bytes"] / gzip["bytes"], at_most=0.5)
    if jobs := found.get("extraction"):
        slower = min(figures["speed"] for name, figures in jobs.items() if name.startswith("freshrank"))
        yield Target("extraction / one Example a row", slower / jobs["one Example a row"]["speed"], 35)
    if layouts := found.get("layouts"):
        yield from _layouts({name: figures["seconds"] for name, figures in layouts.items()})
    for order, figures in found.get("orders", {}).items():
        yield Target(f"logs {order}: AUC lost", found["orders"]["in time order"]["auc"] - figures["auc"], at_most=0.002)
    if answers := found.get("first_answers"):
        for start, most in (("init", 5), ("wrong", 2)):
            seconds, name = max((own["seconds"], name) for name, own in answers.items() if name.startswith(start))
            yield Target(f"slowest of its kind, seconds: {name}", seconds, at_most=most)
    if groups := found.get("workers"):
        one, two = groups["one worker"], groups["two workers"]
        yield Target("two workers / one, on a core each", two["speed"] / one["speed"], 1.6)
        yield Target("two workers: AUC apart", abs(two["auc"] - one["auc"]), at_most=0.001)
        yield Target("two workers: the larger share of the table", groups["each of 2"]["table_share"], at_most=0.6)
    if stage := found.get("train_stage"):
        yield Target("the whole train stage / stock Keras", stage["the stage"]["speed"] / _best_keras(stage), 2.8)
    for kind, figures in found.get("compiled", {}).items():
        yield Target(f"{kind}: the compiled step's loss error", figures["loss_error"], at_most=1e-5)
        yield Target(f"{kind}: compilations", figures["compilations"], at_most=8)
    if ages := found.get("old_age"):
        young, old = ages["100 runs"], ages["10,000 runs"]
        for figure, what in _AGE_FIGURES.items():
            yield Target(f"10,000 runs / 100: {what}", old[figure] / young[figure], at_most=2)
    if big := found.get("big_day"):
        yield Target("a big day: peak memory, MB", big["the day"]["all_mb"], at_most=12_000)
    if "the release" in (small := found.get("small_run", {})):
        ratio = small["freshrank"]["seconds"] / small["the release"]["seconds"]
        yield Target("a warm start on 100,000 rows / the release's", ratio, at_most=0.5)
    if commands := found.get("comparing"):
        ratio = commands["compare"]["seconds"] / commands["replay"]["seconds"]
        yield Target("comparing three variants / one replay", ratio, at_most=2)
    if days := found.get("history_cost"):
        yield from _history_cost({name: figures["seconds"] for name, figures in days.items()})
    if requests := found.get("ranking"):
        for api in ("REST", "gRPC"):
            rank, whole = requests[f"rank, {api}"], requests[f"serving_default, {api}"]
            yield Target(f"{api}: the server's CPU, rank / whole rows", rank["cpu_ms"] / whole["cpu_ms"], at_most=0.5)
            yield Target(f"{api}: the bytes of a request to rank", rank["bytes"], at_most=5000)
    if runs := found.get("whole_runs"):
        yield from _whole_runs(runs)


def _best_keras(found: Mapping[str, Figures]) -> float:
    return max(figures["speed"] for name, figures in found.items() if name.startswith("stock Keras"))


def _training(found: Mapping[str, Figures]) -> Iterator[Target]:
    ours, tiered = found["freshrank"], found["freshrank, a quarter in memory"]
    for name, least in (("PyTorch, one sparse table", 1.4), ("matrix products only", 0.7)):
        if name in found:
            yield Target(f"training / {name}", ours["speed"] / found[name]["speed"], least)
    if rounded := found.get("freshrank, bfloat16"):
        yield Target("bfloat16 / float32: speed", rounded["speed"] / ours["speed"], 1.2)
        yield Target("bfloat16: AUC apart", abs(rounded["auc"] - ours["auc"]), at_most=0.001)
    yield Target("share of time waiting for input", ours["waiting"], at_most=0.03)
    yield Target("a quarter in memory / all: speed", tiered["speed"] / ours["speed"], 0.7)
    yield Target("a quarter in memory: AUC apart", abs(tiered["auc"] - ours["auc"]), at_most=0.001)
    small, exact = found["int8 export"], found["float32 export"]
    yield Target("int8 export / float32: size", small["bytes"] / exact["bytes"], at_most=0.45)
    yield Target("int8 export: AUC apart", abs(small["auc"] - exact["auc"]), at_most=0.0005)


def _layouts(seconds: Mapping[str, float]) -> Iterator[Target]:
    yield Target(f"time with {HISTORY} / without", seconds[HISTORY] / seconds["{day} folders"], at_most=2)
    for name in (name for name in seconds if name + RELEASE in seconds):
        least = 4 if name in ("{day} folders", "one flat folder", "Delta", "Iceberg") else 2
        yield Target(f"speed from {name} / the release's", seconds[name + RELEASE] / seconds[name], least)


def _history_cost(seconds: Mapping[str, float]) -> Iterator[Target]:
    large = "ten times the rows"
    for name, other, most in (
        ("day 5", "without", 2),
        (large, f"{large}, without", 2),
        ("39 features", "39 features, without", 2),
        ("day 60", "day 5", 1),
        (large, "day 5", 10),
        (f"{large}, one hot key", "day 5", 10),
    ):
        yield Target(f"extraction's time: {name} / {other}", seconds[name] / seconds[other], at_most=most)


def _whole_runs(found: Mapping[str, Figures]) -> Iterator[Target]:
    once, tenfold = found["some rows"], found["ten times the rows"]
    small = found["a warm start on 100,000 rows"]["seconds"]
    for suffix, what, most in (("_seconds", "time", 11), ("_mb", "peak memory", 1.3)):
        ratio, name = max((tenfold[name] / once[name], name) for name in once if name.endswith(suffix))
        yield Target(f"ten times the rows: {what}, worst stage ({name.removesuffix(suffix)})", ratio, at_most=most)
    # Less a small run's time, which is nearly all start-up, and would make any two runs look alike.
    wide, narrow = (run["seconds"] - small for run in (found["as many values in 1,200 features"], tenfold))
    yield Target("cost a value, 1,200 features / 39", wide / narrow, at_most=2)
