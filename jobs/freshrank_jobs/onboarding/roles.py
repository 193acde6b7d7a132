"""Infers which kind of feature each column is, from a sample of its values and of the label."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.logs.values import MISSING_NUMBERS, as_ids, as_joined_ids
from freshrank.spec.common import LIST_ITEMS
from freshrank_client.values import bracketed_items
from freshrank_jobs.onboarding.times import looks_like_time

Floats = NDArray[np.float64]
LIST_SEPARATORS = ("|", ";", ",", "^", " ")
# A column that explains this share of the label's variance is a leak, or carries more than noise.
GIVES_AWAY, TELLS = 0.8, 0.003
FEW_VALUES = 12
_ID_WORDS = {"id", "ids", "uid", "uuid", "key", "code", "sku", "zip", "postcode", "type", "category", "cat", "hash"}
_ID_WORDS |= {"user", "item", "movie", "product", "post", "campaign", "site", "device", "country", "city", "region"}
_QUANTITY_WORDS = {"age", "amount", "avg", "cnt", "cost", "count", "days", "duration", "followers", "height", "hours"}
_QUANTITY_WORDS |= {"length", "minutes", "n", "num", "price", "rate", "score", "seconds", "size", "total", "views"}
_QUANTITY_WORDS |= {"balance", "bid", "budget", "cents", "clicks", "fee", "impressions", "income", "likes", "micros"}
_QUANTITY_WORDS |= {"plays", "qty", "quantity", "revenue", "salary", "sales", "shares", "spend", "sum", "votes"}
_QUANTITY_WORDS |= {"weight"}
_PROBABILITY_WORDS = {"p", "pctr", "pcvr", "pred", "predicted", "prediction", "prob", "proba", "probability", "true"}
_NUMBER = re.compile(
    r"\s*[-+]?(\d+(,\d+)?|\d{1,3}(,\d{3})+(\.\d+)?|\d{1,3}(\.\d{3})+,\d+|\d+\.\d*|\.\d+)([eE][-+]?\d{1,2})?\s*",
    re.ASCII,
)
_ADDRESS = re.compile(r"(.* |client|user|remote|src)?ip(v)? ?(addr|address)?( (int|num|long|hash))?")
# A word for something that a user does with an item.
REACTION = re.compile(
    r"(click|(dis)?like|(un)?follow|comment|forward|hate|share|fav(ou?rite)?|collect|save|bookmark|purchase|order"
    r"|convert|finish|complete|install|download|retweet|(up|down)vote|report|book|bounce|attribute|enter)(e?d)?"
    r"|tap(ped)?|skip(ped)?|reply|replied|buy|bought|conversion|cart|booking|hide|subscribe|reward|label"
)


@dataclass(frozen=True)
class Role:
    kind: Literal["categorical", "numeric", "multi", "vectors"] | None
    why_not: str = ""
    options: dict[str, str | int] | int | None = None  # of a list, or a vector's length
    comma: str | None = None  # a number in it that has one
    guessed: bool = False  # integers whose name does not say whether they are ids or quantities
    least: int | None = None  # of integers that could be the places at which items are shown
    is_unique: bool = False


_UNIQUE = Role(None, "it differs in every row, as a row's id does", is_unique=True)
_PROBABILITY = Role(
    None, "it seems to be a probability that a model or a simulator gave, which a request will not have"
)


def role_of(name: str, values: pa.Array, labels: NDArray[np.bool_], is_quoted: bool = False) -> Role:
    """Infer a column's role from its values, which are text or lists of text. If `is_quoted`, it is stored as text."""
    listed = pa.types.is_list(values.type)
    column = _Column(as_joined_ids(values, name, "|")[0] if listed else values, labels)
    if len(column.distinct) == 1:
        return Role(None, "it is always the same" if column.distinct[0] else "it is empty")
    if column.only_on_positives:
        return Role(None, "it is set only where the label is true, which gives the label away")
    if max(column.skill_of_values, column.skill_of_size) > GIVES_AWAY:
        return Role(None, "it gives the label away")
    if listed:
        return _vector(values) or _list(column, "|")
    if looks_like_time(name, column.present):
        return Role(None, "it is a time, and tomorrow's will be new")
    return _number(name, column, is_quoted) if column.numbers is not None else _text(column)


class _Column:
    def __init__(self, values: pa.Array, labels: NDArray[np.bool_]) -> None:
        encoded = pc.dictionary_encode(pc.fill_null(values, ""))
        self.distinct: list[str] = encoded.dictionary.to_pylist()
        self.codes, self._labels = encoded.indices.to_numpy(), labels
        self.counts = np.bincount(self.codes)
        self.is_present = np.array([text.strip().lower() not in MISSING_NUMBERS for text in self.distinct])
        self.present = [text for text, is_present in zip(self.distinct, self.is_present, strict=True) if is_present]
        self.rows = int(self.counts[self.is_present].sum())

    @property
    def is_unique(self) -> bool:
        return len(self.present) > 0.98 * self.rows > 0.5 * len(self.codes)

    @cached_property
    def numbers(self) -> Floats | None:
        """Return each distinct value as a number, or None unless nearly all rows hold a number or nothing."""
        numbers = np.where(self.is_present, list(map(_parsed, self.distinct)), np.nan)
        return numbers if self.counts[~np.isnan(numbers)].sum() >= max(0.99 * self.rows, 1) else None

    @property
    def only_on_positives(self) -> bool:
        usual = np.bincount(self.codes[~self._labels], minlength=1).argmax()
        unusual = self._labels[self.codes != usual]
        return bool(len(unusual) >= 8 and unusual.mean() > 0.99 and self._labels.mean() < 0.7)

    @cached_property
    def skill_of_values(self) -> float:
        return self._skill(self.codes)

    @cached_property
    def skill_of_size(self) -> float:
        """Return the skill of the column's quantile bins. Missing values sort last, so they get a bin of their own."""
        if self.numbers is None:
            return 0
        values = self.numbers[self.codes]
        edges = np.unique(np.nanquantile(values, np.linspace(0, 1, 33), method="nearest"))
        return self._skill(np.searchsorted(edges, values))

    def _skill(self, groups: NDArray[np.integer]) -> float:
        """Return the share of the label's variance that the groups explain, with shrunk leave-one-out rates."""
        labels, rate = self._labels.astype(float), self._labels.mean()
        others = np.bincount(groups, labels)[groups] - labels + 10 * rate
        return float(1 - np.mean((labels - others / (np.bincount(groups)[groups] + 9)) ** 2) / labels.var())


def _parsed(text: str) -> float:
    """Read a number with either decimal mark, and with or without its thousands grouped. Other text is NaN."""
    if not _NUMBER.fullmatch(text):
        return np.nan
    if "," not in text:
        return float(text)
    commas_group = text.rfind(".") > text.rfind(",") or text.count(",") > 1
    return float(text.replace(",", "") if commas_group else text.replace(".", "").replace(",", "."))


def words_of(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _number(name: str, column: _Column, is_quoted: bool) -> Role:
    assert column.numbers is not None
    known = ~np.isnan(column.numbers)
    numbers, counts, words = column.numbers[known], column.counts[known], words_of(name)
    commas = sorted(
        (text for text in column.present if "," in text), key=lambda text: bool(re.search(r",\d{3}$", text))
    )
    if (numbers % 1).any() and numbers.min() >= 0 and numbers.max() <= 1 and _PROBABILITY_WORDS & set(words):
        return _PROBABILITY
    if words[-1:] == ["ids"] and commas:
        return _list(column, ",")
    if words[-1:] in (["id"], ["version"]) and not column.is_unique:
        lost = as_ids(pa.array(column.present))[1].any()
        return Role(None, "its ids have lost digits as floats") if lost else Role("categorical")
    if _ADDRESS.fullmatch(" ".join(words)):
        return _UNIQUE if column.is_unique else Role("categorical")
    if commas or (numbers % 1).any():
        return Role("numeric", comma=commas[0] if commas else None)
    padded = any(re.match(r"0\d", text) for text in column.present)
    last, is_quantity = words[-1] if words else "", bool(_QUANTITY_WORDS & set(words))
    is_id = padded or last in ("id", "ids") or (last in _ID_WORDS and not is_quantity)
    if is_quantity and not is_id and last != "num":
        return Role("numeric")
    if column.is_unique:
        counted_up = np.ptp(numbers) < 20 * len(numbers) or np.median(np.abs(numbers)) > 1e9
        names_rows = is_id or is_quoted or (counted_up and not _is_skewed(numbers))
        return _UNIQUE if names_rows else Role("numeric", guessed=True)
    is_plain = is_id or len(numbers) <= FEW_VALUES
    if not (is_id or is_quoted) and _is_mostly_zero_amount(numbers, counts):
        return Role("numeric", guessed=True, least=0)
    is_categorical = is_plain or is_quoted or _behaves_as_id(column, numbers, counts)
    return Role("categorical" if is_categorical else "numeric", guessed=not is_plain, least=int(numbers.min()))


def _is_mostly_zero_amount(numbers: Floats, counts: NDArray[np.int64]) -> bool:
    """The other values are too many for codes, and are not the huge, evenly spread ones of a hash."""
    if len(numbers) <= FEW_VALUES or 2 * counts[numbers == 0].sum() <= counts.sum():
        return False
    return bool(np.median(np.abs(numbers)) < 1e8 or _is_skewed(numbers))


def _behaves_as_id(column: _Column, numbers: Floats, counts: NDArray[np.int64]) -> bool:
    """Tell ids from quantities. Neighbouring quantities are alike in frequency and effect, and ids are not."""
    ordered, tells_apart = counts[np.argsort(numbers)], column.skill_of_values > max(column.skill_of_size, 0) + TELLS
    if _is_skewed(numbers):
        # Ids that are numbered by popularity are skewed too, but their large values are rare. An item's count recurs.
        return bool(tells_apart and np.median(ordered[-len(ordered) // 4 :]) < 2 and ordered[:10].mean() > 20)
    if np.median(np.abs(numbers)) > 1e8 or tells_apart:
        return True
    if column.skill_of_size > TELLS or _falls_steadily(ordered):
        return False
    roughness = np.mean(np.diff(ordered) ** 2 / (ordered[1:] + ordered[:-1]))  # About 1 where only chance makes it.
    thirds = [part.mean() for part in np.array_split(ordered, 3)]
    return bool(roughness > 2 or (len(numbers) > 100 and max(thirds) < 1.3 * min(thirds) and ordered.mean() > 2))


def _is_skewed(numbers: Floats) -> bool:
    """Say whether the distinct values thin out as they grow, as amounts do. Ids are spread evenly, or lie in runs."""
    low, quarter, middle, upper, high, top = np.quantile(numbers, [0.05, 0.25, 0.5, 0.75, 0.9, 0.98])
    gaps = np.array([quarter - low, middle - quarter, upper - middle, high - upper, top - high]) / [20, 25, 25, 15, 8]
    return bool(gaps[4] > 1.3 * gaps[3] > 1.3**2 * gaps[2] and gaps[4] > 4 * gaps[1])


def _falls_steadily(ordered: NDArray[np.int64]) -> bool:
    return bool((np.diff(ordered[:8]) < 0).all())


def _text(column: _Column) -> Role:
    some = column.present[:5000]
    if some and all(text.startswith("[") and text.endswith("]") for text in some):
        lists = pa.array([bracketed_items(text) for text in some], pa.list_(pa.string()))
        if lists.null_count:
            return Role(None, "it holds lists of lists or of objects")
        return _vector(lists) or _list(column, "|")
    for separator in LIST_SEPARATORS:
        items = [item for text in some for item in text.split(separator) if item]
        several = sum(separator in text for text in some) >= max(0.2 * len(some), 3)
        prose = any(not re.search(r"\d", item) if separator == " " else item != item.strip() for item in items)
        if several and not prose and len(set(items)) < 0.5 * len(items):
            return _vector(pa.array([text.strip("[]").split(separator) for text in some])) or _list(column, separator)
    if some and np.mean([text.count(" ") for text in some]) >= 2.5 and len(column.present) > max(0.2 * column.rows, 50):
        return Role(None, "it is free text")
    return _UNIQUE if column.is_unique else Role("categorical")


def _list(column: _Column, separator: str) -> Role:
    longest = max(text.count(separator) + 1 for text in column.distinct)
    return Role("multi", options={"separator": separator} | ({"max_length": 1000} if longest > LIST_ITEMS / 10 else {}))


def _vector(lists: pa.Array) -> Role | None:
    """Return the role of a vector if the lists all have one length and hold fractions."""
    lengths = set(pc.list_value_length(lists).to_pylist()) - {None, 0}
    numbers = np.array([_parsed(text or "") for text in pc.list_flatten(lists)[:5000].to_pylist()])
    if len(lengths) == 1 and not np.isnan(numbers).any() and (numbers % 1).any():
        return Role("vectors", options=lengths.pop())
    return None
