import numpy as np
import pytest

from freshrank.features.cross_search import useful_pairs


@pytest.mark.parametrize("rate", [-4, -1])
def test_only_pairs_that_add_something_are_chosen_the_best_first(rate):
    rng = np.random.default_rng(0)
    ids = {name: rng.integers(0, 12, 60_000) for name in "abcde"}
    ids["twin of a"] = ids["a"]
    keys = {name: rng.integers(-(2**62), 2**62, 12)[own] for name, own in ids.items()}
    alone = rate + sum(rng.normal(0, 0.5, 12)[ids[name]] for name in "abcde")
    paired = rng.normal(0, 1, (12, 12))[ids["a"], ids["b"]] + rng.normal(0, 0.6, (12, 12))[ids["c"], ids["d"]]

    def found(logits, most=16):
        pairs = useful_pairs(keys, rng.random(60_000) < 1 / (1 + np.exp(-logits)), most)
        return [sorted(name[-1] for name in pair) for pair in pairs]

    assert found(alone) == []
    assert found(alone + paired) == [["a", "b"], ["c", "d"]]
    assert found(alone + paired, most=1) == [["a", "b"]]
