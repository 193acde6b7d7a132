"""The pipeline spec: what to learn, from which logs. Descriptions here become an editor's hover text."""

import re
from datetime import timedelta
from typing import Annotated, Literal, Self, get_args

from croniter import croniter
from pydantic import Field, field_validator, model_validator

from freshrank.spec.common import NAME, SPAN, Count, Section, Text, length_of, mentioned
from freshrank.spec.features import Features
from freshrank.spec.logs import Logs

Days = Annotated[str, Field(pattern=r"^[1-9]\d{0,4}d$")]
MixedPrecision = bool | Literal["auto"]
Precision = Literal["float32", "int8"]
DataCheck = Literal["rejected", "biased", "copies", "volume", "label_rate", "missing", "unseen", "drift"]
GateMetric = Literal["auc", "request_auc", "ndcg", "mrr"]
_NETWORK_OPTIONS = {
    "wide": set(),
    "wide_deep": {"embedding_dim", "hidden"},
    "dcn": {"embedding_dim", "hidden", "cross_layers"},
    "dcn_v2": {"embedding_dim", "hidden", "cross_layers", "rank"},
    "ple": {"embedding_dim", "hidden", "experts"},
    "custom": {"embedding_dim", "network"},
}


def days_in(span: str) -> int:
    return int(span.removesuffix("d"))


class Model(Section):
    kind: Literal["wide", "wide_deep", "dcn", "dcn_v2", "ple", "custom"] = Field(
        "wide_deep", description="The network."
    )
    embedding_dim: Count = Field(16, le=1024, description="The width of each id's vector.")
    hidden: list[Count] = Field([256, 128, 64], min_length=1, description="The widths of the hidden layers.")
    cross_layers: Count = Field(2, le=16, description="For dcn and dcn_v2.")
    rank: Count | None = Field(None, description="For dcn_v2: low-rank cross layers. Full if left out.")
    experts: Count = Field(1, le=16, description="For ple: how many experts each label has, and how many are shared.")
    network: str | None = Field(
        None, pattern=r"^\w+(\.\w+)*:\w+$", description="For custom: a Keras layer's class, as package.module:Class."
    )

    @property
    def vector_width(self) -> int:
        return 0 if self.kind == "wide" else self.embedding_dim

    @property
    def options(self) -> set[str]:
        """The keys that have an effect on this kind."""
        return _NETWORK_OPTIONS[self.kind]

    @model_validator(mode="after")
    def _options_fit_the_kind(self) -> Self:
        for name, field in type(self).model_fields.items():
            if name not in {"kind", *self.options} and getattr(self, name) != field.default:
                raise ValueError(f"`{name}` has no effect on the kind {self.kind}; remove it, or change the kind")
        if self.kind == "custom" and self.network is None:
            raise ValueError("the kind custom needs `network`, as package.module:Class")
        return self


class KeyTable(Section):
    min_count: Count = Field(2, description="How often an id must occur, over all days, to get a row of its own.")
    expire_after: Days = Field("180d", description="An id that has not occurred for this long is forgotten: 30d.")
    max_rows: Count = Field(20_000_000, le=2_000_000_000, description="Past this, rare and stale ids lose their rows.")
    serve_as: Precision = Field("float32", description="How the export stores vectors. The gate scores it that way.")


class Train(Section):
    history: str | None = Field(
        None, pattern=r"^([1-9]\d{0,4}d|all)$", description="Days to read, the run's own included: 30d, or all."
    )
    batch_size: Count | None = Field(None, description="Follows the number of rows if left out.")
    epochs: Annotated[int, Field(gt=0, le=100)] | Literal["auto"] = Field(
        "auto", description="How many passes a run makes over its rows. With auto, a small run tries what is best."
    )
    learning_rate: float = Field(0.001, gt=0, description="Adam's rate, for the network.")
    embedding_rate: float = Field(0.05, gt=0, description="Adagrad's rate, for the table.")
    dropout: float = Field(0, ge=0, lt=1, description="The share of the embeddings' entries that each step zeroes.")
    weight_decay: float = Field(0, ge=0, le=10, description="A step shrinks a weight by this times its rate.")
    seed: int = Field(0, ge=0, lt=2**31, description="Decides the starting weights, and the dropout.")
    keep_negatives: float = Field(1, ge=0.001, le=1, description="The share of rows with no positive label to learn.")
    full_every: Days | None = Field(None, description="Start from nothing this often: 7d.")
    require_gpu: bool = Field(False, description="Fail where there is no GPU, instead of training on the CPU.")
    mixed_precision: MixedPrecision = Field(
        "auto", description="Train the network in bfloat16; with auto, where the device has it. Serving stays float32."
    )


class Holdout(Section):
    fraction: float = Field(0.1, gt=0, le=0.5, description="The share of the day's rows to judge on: the newest.")
    min_rows: Count = Field(1000, description="The holdout grows until it has this many rows.")
    min_positives: Count = Field(50, description="It grows to this many positives too. Fewer is a refusal.")


class Checks(Section):
    ignore: list[Text] = Field([], description="Data checks, features or labels that never stop a run.")


class Gate(Section):
    min_auc: float = Field(0.55, ge=0.5, le=1, description="A model below this AUC on the main label is refused.")
    metric: GateMetric = Field("auc", description="What to compare models by. All but auc are taken within requests.")
    trusted: list[Text] = Field([], description="Features that are known to be no leak, whatever the leak checks find.")
    max_miscalibration: float = Field(0.25, gt=0, description="How far the mean score's odds may be from the label's.")
    max_latency_ms: float = Field(500, gt=0, description="The longest that a typical request of 50 rows may take.")


class Serving(Section):
    sent: list[Text] = Field(
        [], description="Counters, sequences and joined columns that callers send, and that the export does not carry."
    )
    max_bundle_gb: float | None = Field(
        None, gt=0, le=8, description="The most memory that what the export carries may take: 2 if left out."
    )

    @property
    def most_gb(self) -> float:
        return self.max_bundle_gb or 2


class ReleasePolicy(Section):
    mode: Literal["auto", "approve", "canary"] = Field(
        "auto", description="Who puts live a model that has passed the gate: the run, a person, or real clicks."
    )
    share: float = Field(0.1, ge=0.001, le=0.5, description="For canary: the share of users that get the challenger.")
    trial: str = Field(
        "7d",
        pattern=r"^[1-9]\d{0,2}[hd]$",
        description="For canary: after so much traffic, a challenger that is not clearly worse goes live.",
    )

    @property
    def canary_share(self) -> float:
        return self.share if self.mode == "canary" else 0

    @property
    def canary_length(self) -> timedelta:
        return length_of(self.trial)

    @model_validator(mode="after")
    def _options_fit_the_mode(self) -> Self:
        for name in ("share", "trial"):
            if self.mode != "canary" and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"`{name}` has no effect in the mode {self.mode}; remove it, or set `mode: canary`")
        return self


class Monitoring(Section):
    max_auc_drop: float = Field(
        0.02, gt=0, le=1, description="Page if the live model's AUC is clearly this far below that of recent days."
    )
    max_skew: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Page if a larger share of the logged scores differ from the recomputed ones.",
    )


class Schedule(Section):
    cron: str | None = Field(None, description="When to learn the period before, in the logs' time zone.")
    asset: Text | None = Field(None, description="The name of an Airflow asset whose events start runs instead.")
    asset_uri: Text | None = Field(None, description="That asset's URI, if it is not the same as its name.")
    window: str = Field("5h", pattern=SPAN, description="The time a run has: 5h, 90m or 30s.")

    @property
    def window_length(self) -> timedelta:
        return length_of(self.window)

    @field_validator("cron")
    @classmethod
    def _valid_cron(cls, cron: str | None) -> str | None:
        if cron is not None and not croniter.is_valid(cron):
            raise ValueError(f"{cron!r} is not a cron expression; '0 1 * * *' is 01:00 every day")
        return cron

    @model_validator(mode="after")
    def _one_trigger(self) -> Self:
        if self.cron and self.asset:
            raise ValueError("both `cron` and `asset` would start runs; keep one")
        if self.asset_uri and not self.asset:
            raise ValueError("`asset_uri` needs the asset's name, in `asset`")
        return self


class Spec(Section):
    """A freshrank pipeline."""

    name: str = Field(
        pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,63}$",
        description="Names the DAG and the model: a letter, then up to 63 letters, digits, - or _.",
    )
    logs: Logs
    labels: dict[Annotated[str, Field(pattern=NAME)], Text] = Field(
        min_length=1,
        description="A name (letters, digits and _) for each column or Spark SQL condition. The first is the main one.",
    )
    group: Text | None = Field(None, description="The column that tells users apart, for per-user AUC and the gate.")
    request: Text | None = Field(None, description="The column that tells requests apart. By default, the group.")
    segments: list[Text] = Field([], max_length=8, description="Columns, such as platform, to judge a model by.")
    weight: Text | None = Field(None, description="A column or Spark SQL expression: how much each row counts.")
    features: Features
    model: Model = Model()
    table: KeyTable = KeyTable()
    train: Train = Train()
    holdout: Holdout = Holdout()
    checks: Checks = Checks()
    gate: Gate = Gate()
    serving: Serving = Serving()
    release: ReleasePolicy = ReleasePolicy()
    monitoring: Monitoring = Monitoring()
    schedule: Schedule = Schedule()

    @property
    def main_label(self) -> str:
        return next(iter(self.labels))

    @property
    def mentioned_columns(self) -> list[str]:
        """List every word of the spec that could name a column. Plain names come last, so their spelling wins."""
        words = mentioned([*self.labels.values(), self.weight or ""])
        return [*words, *self.logs.mentioned_columns, *self.breakdowns, *self.features.columns]

    @property
    def breakdowns(self) -> list[str]:
        """List the columns by which evaluation groups rows."""
        return [*filter(None, [self.group, self.request]), *self.segments]

    @property
    def newer_columns(self) -> list[str]:
        """List the columns that the logs of earlier days may lack."""
        return [*self.features.columns, *self.segments, *self.logs.served_columns, *filter(None, [self.logs.id])]

    def with_found_crosses(self, crosses: list[list[str]]) -> Self:
        """Put these in place of `wide_crosses: auto`."""
        if not crosses or self.features.wide_crosses != "auto":
            return self
        return self.model_copy(update={"features": self.features.model_copy(update={"wide_crosses": crosses})})

    def as_parameters(self) -> dict[str, str]:
        """Flatten the keys that shape a model into parameters by which MLflow can compare runs."""
        sections = self.model_dump(include={"labels", "features", "model", "table", "train", "holdout", "gate"})
        flat = {f"{section}.{key}": str(value) for section, keys in sections.items() for key, value in keys.items()}
        return flat | {"logs.path": self.logs.path, "weight": str(self.weight)}

    @property
    def cron(self) -> str:
        return self.schedule.cron or ("10 * * * *" if self.logs.hourly else "0 1 * * *")

    @field_validator("segments")
    @classmethod
    def _each_once(cls, columns: list[str]) -> list[str]:
        return list(dict.fromkeys(columns))

    @model_validator(mode="after")
    def _history_has_an_end(self) -> Self:
        if self.logs.sql and not self.logs.in_day_files and self.train.history == "all":
            raise ValueError("a query cannot tell which days there are; give train.history in days, such as 30d")
        return self

    @model_validator(mode="after")
    def _history_can_be_computed(self) -> Self:
        features = self.features
        if (features.history_keys or features.time) and not self.logs.time:
            raise ValueError("counters, sequences and `time` need to know when each row was shown; set logs.time")
        for name, sequence in features.sequences.items():
            if sequence.when not in (None, *self.labels):
                raise ValueError(f"the `when` of {name} is {sequence.when!r}; give one of {', '.join(self.labels)}")
        if self.logs.hourly and features.refresh and timedelta(hours=1) % length_of(features.refresh):
            raise ValueError("each hourly run renews the features, so features.refresh must divide an hour: 15m, say")
        return self

    @model_validator(mode="after")
    def _sends_what_exists(self) -> Self:
        for name in self.serving.sent:
            if name not in (*self.features.columns, *self.features.history_keys):
                raise ValueError(f"serving.sent has {name!r}; give a counter, a sequence or a joined feature")
        return self

    @model_validator(mode="after")
    def _gate_has_what_it_needs(self) -> Self:
        if self.gate.metric != "auc" and not (self.request or self.group or (self.logs.expand and not self.logs.sql)):
            raise ValueError(f"gate.metric {self.gate.metric} is taken within requests; name their column in `request`")
        for name in self.gate.trusted:
            if name not in self.features.columns:
                raise ValueError(f"gate.trusted has {name!r}; give a column that is among the features")
        return self

    @model_validator(mode="after")
    def _canary_can_be_read_out(self) -> Self:
        if self.release.mode == "canary" and not (self.group and self.logs.served_version):
            raise ValueError(
                "a canary is judged by user and by version; name those columns in group and logs.served_version"
            )
        return self

    @model_validator(mode="after")
    def _ignores_what_exists(self) -> Self:
        for name in self.checks.ignore:
            if name not in (*get_args(DataCheck), *self.features.columns, *self.labels):
                raise ValueError(
                    f"checks.ignore has {name!r}; give a feature, a label or one of {', '.join(get_args(DataCheck))}"
                )
        return self

    @model_validator(mode="after")
    def _no_label_among_features(self) -> Self:
        for name, source in self.labels.items():
            compared = re.fullmatch(r"\s*(\w+)\s*[<>=!]+\s*([-\d.]+|'[^']*')\s*", source)
            if (column := compared[1] if compared else source) in self.features.columns:
                raise ValueError(
                    f"{column!r} makes the label {name!r} and would give it away; take it out of `features`"
                )
        return self
