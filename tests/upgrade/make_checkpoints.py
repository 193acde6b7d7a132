"""Trains a model of each kind with a release's code, which must be first on PYTHONPATH: `make_checkpoints.py FOLDER`.

Each gets a folder with its spec, records and checkpoint, the scores that the release gave, and the scores that it gave
after going on from the checkpoint for one more epoch, which depend on Adam's state.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa

from freshrank.records.schema import Schema
from tests import builders

try:
    from freshrank_models.export.saved_model import export
except ImportError:
    from freshrank_models.export import export

SIZES = {"embedding_dim": 4, "hidden": [8, 8, 8]}  # Alike, so that weights in the wrong order would still fit.
MODELS = {
    "wide": {"kind": "wide"},
    "wide_deep": SIZES,
    "dcn": SIZES | {"kind": "dcn"},
    "dcn_v2": SIZES | {"kind": "dcn_v2", "rank": 3},
    "ple": SIZES | {"kind": "ple"},
    "custom": {"kind": "custom", "network": "steady_network:Steady"},
}


def main(folder):
    sys.path.append(str(folder))  # It holds the custom network.
    for kind, model in MODELS.items():
        rows, features = builders.shop_rows(256), builders.make_spec().features.model_dump(exclude_unset=True)
        rows, logs = rows.append_column("_label_like", rows["_label_click"][::-1]), {"path": "/logs/{day}"}
        if hasattr(builders, "with_history"):  # The first release has neither sequences nor counters.
            features["sequences"] = {name: {"of": "item", "length": 3} for name in ("read", "bought")}
            if kind != "ple":  # That one is exported, which would take a snapshot of the counters.
                features["counters"], logs["time"] = {"stats": {"by": "item", "windows": ["1d"]}}, "at"
            counts = pa.FixedSizeListArray.from_arrays(np.float32([[5, 9, 1, 2], [7, 20, 9, 0]] * 128).ravel(), 4)
            rows = (
                builders.with_history(rows)
                .append_column("bought", rows["tags"])
                .append_column("_history_stats", counts)
            )
        spec = builders.make_spec(model=model, features=features, logs=logs, labels={"click": "a", "like": "b"})
        (records := folder / kind).mkdir()
        slices = [builders.write_slice(records, Schema.of(spec), [rows])]
        student = builders.Student(records, slices, spec)
        student.learn(32)
        shutil.copytree(student.saved(), records / "checkpoint")
        np.save(records / "scores.npy", student.score(slices).scores)
        if kind == "ple":
            export(student.ranker(), rows.slice(0, 1), records / "export")
        student.learn(32)
        np.save(records / "later_scores.npy", student.score(slices).scores)
        (records / "spec.json").write_text(spec.model_dump_json(exclude_unset=True))
        (records / "slice.json").write_text(slices[0].model_dump_json())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
