"""The SQL behind the scoreboard. Each query reads the view `scored`, or the tables that those above it have made."""

from freshrank.evaluation.metrics import WITHIN_REQUESTS


def steps(keys: str, only: str = "true") -> str:
    """For each distinct score within the keys, the weight of each class at it, and below it with ties counting half."""
    return f"""
        select *, sum(pos) over upto - pos / 2 as pos_below, sum(neg) over upto - neg / 2 as neg_below
        from (
            select {keys}, s, sum(w * y) as pos, sum(w * (1 - y)) as neg, sum(w * c) as expected
            from scored where {only} group by all)
        window upto as (partition by {keys} order by s rows unbounded preceding)"""


def aucs(keys: str, of_steps: str) -> str:
    return f"""
        select {keys}, sum(pos) as p, sum(neg) as n, sum(pos * neg_below) / (sum(pos) * sum(neg)) as auc
        from ({of_steps}) group by all having p > 0 and n > 0"""


# The requests that have both classes. Tied rows share their gains, and the first positive has its expected place.
REQUESTS = """
    select part, request, min(unit) as unit, avg(w) as w,
        1 - (sum(y * (above + (tied + 1) / 2)) - sum(y) * (sum(y) + 1) / 2) / (sum(y) * sum(1 - y)) as request_auc,
        sum(tied_positives / tied / ln(place + 1)) / sum((place <= positives)::int / ln(place + 1)) as ndcg,
        max(y / (above + (tied + 1) / (tied_positives + 1))) as mrr
    from (
        select *, row_number() over ranked as place, rank() over ranked - 1 as above,
            count(*) over ties as tied, sum(y) over ties as tied_positives,
            sum(y) over (ranked rows between unbounded preceding and unbounded following) as positives
        from scored where request is not null
        window ranked as (partition by part, request order by s desc),
            ties as (partition by part, request order by s desc range between current row and current row))
    group by part, request having sum(y) > 0 and sum(y) < count(*) and sum(w) > 0"""

# How far each unit moves the AUC (DeLong and others, 1988; for clusters, Obuchowski, 1997), the mean residual and the
# metrics within requests.
INFLUENCE = f"""
    from (
        select part, unit, count(*) as size, sum(w / (p + n)) as share,
            sum(w * if(y = 1, (neg_below / n - auc) / p, (1 - pos_below / p - auc) / n)) as auc,
            sum(w * (y - c - (p - predicted) / (p + n)) / (p + n)) as mean
        from scored join steps using (part, s) join aucs using (part)
            join (select part, sum(w * c) as predicted from scored group by part) using (part)
        group by all)
    left join (
        select part, unit, {", ".join(f"sum(w * ({name} - mean_{name}) / total) as {name}" for name in WITHIN_REQUESTS)}
        from requests join (
            select part, sum(w) as total,
                {", ".join(f"sum(w * {name}) / sum(w) as mean_{name}" for name in WITHIN_REQUESTS)}
            from requests group by part) using (part)
        group by all) using (part, unit)"""


def spread(influence: str) -> str:
    """Sum up the units' influences for a standard error. Each has its `share` of the weight, and its `size`.

    A large unit pulls the mean towards itself, which its share makes up for (Bell and McCaffrey, 2002).
    """
    square = f"({influence}) ** 2"
    return f"[sum({square} / greatest(1 - share, 0)), sum({square}), sum(({influence}) ** 4), count(*), max(size)]"
