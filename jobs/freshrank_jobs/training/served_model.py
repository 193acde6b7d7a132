"""A run's model as it is served, and its probe: the requests and scores against which a release checks a server."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from freshrank.clients.registry import Registry
from freshrank.errors import DamagedError, InputError, PermanentError
from freshrank.evaluation.results import Probe, RankProbe
from freshrank.history.bundle import Bundle, sample_requests
from freshrank.lifecycle.changes import network_code
from freshrank.lifecycle.plan import Plan
from freshrank.records.manifest import some_shards
from freshrank.records.schema import Schema
from freshrank.records.shards import read_sample
from freshrank.settings import Settings
from freshrank.state.bundles import bundle_of
from freshrank.state.runs import Run
from freshrank.storage.files import scratch
from freshrank_models.export import load_export
from freshrank_models.ranker import Ranker
from freshrank_models.scorer import Scorer
from freshrank_models.training import checkpoint

log = logging.getLogger("freshrank")
PROBED_SHARDS = 5


def as_served(run: Run) -> Ranker:
    with run.checkpoint.on_disk() as folder:
        return checkpoint.load(folder, run.plan.spec.table.serve_as)


def from_any_copy(run: Run, version: int, settings: Settings) -> Ranker | None:
    """Load the model from its checkpoint, its export or MLflow's copy. Return None if all are gone or damaged."""
    if not has_its_code(plan := run.brief_plan):
        raise PermanentError(
            f"The module of {plan.spec.model.network} has been edited or removed since version {version} was trained. "
            "Put it back, or let the next run make a new version."
        )

    def from_export(fetch: Callable[[Path], None]) -> Ranker:
        with scratch() as folder:
            fetch(folder)
            return load_export(folder, run.plan.columns, run.plan.spec.model)

    sources: list[Callable[[], Ranker]] = [
        lambda: as_served(run),
        lambda: from_export(run.export.copy_to),
        lambda: from_export(partial(Registry(settings, run.workspace.name).download, version)),
    ]
    for load in sources:
        try:
            return load()
        except DamagedError as error:
            log.info("One copy of version %s cannot be used. %s", version, error)
    return None


def has_its_code(plan: Plan) -> bool:
    try:
        return network_code(plan.spec.model) == plan.network_code
    except InputError:
        return False


def probe_of(run: Run, scorer: Scorer) -> Probe:
    """Take the raw sample of some shards of the holdout, which is their first rows."""
    parts, bundle = some_shards(run.plan.holdout, PROBED_SHARDS), bundle_of(run.workspace, run.plan)
    samples = [read_sample(run.workspace.records, part) for part in parts]
    probe = probe_for(bundle, pa.concat_tables(samples, promote_options="permissive"), scorer)
    if bundle.snapshot:  # The holdout's own records have the counters of earlier snapshots.
        return probe
    batches = zip(scorer.firsts(parts), samples, strict=True)
    scores = [scorer.scores(batch.inputs)[: len(sample)] for batch, sample in batches]
    return probe.model_copy(update={"scores": _by_label(bundle, np.concatenate(scores))})


def probe_for(bundle: Bundle, sample: pa.Table, scorer: Scorer) -> Probe:
    requests = sample_requests(bundle, sample)
    plain, *ranked = (_by_label(bundle, scores) for scores in scorer.of_rows([request.rows for request in requests]))
    return Probe(
        inputs=requests[0].inputs,
        scores=plain,
        rank=[
            RankProbe(inputs=request.inputs, scores=by_label)
            for request, by_label in zip(requests[1:], ranked, strict=True)
        ],
        has_snapshot=bundle.snapshot is not None,
        signatures=bundle.signatures.columns,
    )


def sample_of(probe: Probe, schema: Schema) -> pa.Table:
    """Recover the raw rows of a probe, which outlasts the records that they came from."""
    count, columns = len(probe.scores[schema.labels[0]]), {}
    for column, name in schema.inputs.items():
        kind, shape = schema.logged[column].request_type
        values = probe.inputs.get(name) or [schema.features.training_only[column]] * count
        texts = kind == "string"
        columns[name] = pa.array(map(str, values) if texts else values, None if texts or shape else pa.float32())
    return pa.table(columns)


def _by_label(bundle: Bundle, scores: NDArray[np.float32]) -> dict[str, list[float]]:
    return dict(zip(bundle.schema.labels, scores.T.tolist(), strict=True))
