"""What the parser tells about the spec's SQL."""

import subprocess
import sys

import pytest

from freshrank.errors import InputError
from freshrank.spec import sql
from freshrank.spec.common import mentioned


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        ("a > 1 AND b != '0' AND c = 'x' AND d < e", "number id text unclear unclear"),
        ("coalesce(a, b) * 2 > c", "number number number"),
        ("cast(a AS int) + b::double + try_cast(c AS int)", "cast cast text"),
        ("hour(a) + hour(to_timestamp(b, 'HH')) + hour(from_unixtime(c))", "time text number"),
        ("a >= :start AND b < '2026-03-10' AND c + INTERVAL 1 DAY > now()", "time time time"),
        ("CASE a WHEN 7 THEN b ELSE c END || if(d, e, 'x')", "number text text unclear text"),
        ("like > 0 AND comment > 0 AND returning = 'yes' AND agent LIKE 'a%'", "number number text text"),
        ("comment /* it's > 1 */ = 'x' -- or b > 1", "text"),
        ("exists(a, x -> x > b)", "unclear unclear"),
    ],
)
def test_the_node_above_a_column_tells_how_it_is_used(text, kinds):
    assert [use.kind for use in sql.uses(text)] == kinds.split()


def test_a_use_has_its_place_in_the_text():
    text = "`a``b`.c + p.q.r.s.t"
    assert [text[use.start : use.stop] for use in sql.uses(text)] == ["`a``b`.c", "p.q.r.s.t"]


@pytest.mark.parametrize("text", ["-- the user's clicks\nagent = 'bot'", r"'it\'s' || agent || 'a'", "`agent` >"])
def test_a_quote_in_a_comment_or_a_text_hides_no_column(text):
    assert "agent" in mentioned([text])


@pytest.mark.parametrize(
    ("text", "is_steady"),
    [
        ("concat(title, ' over (', 'now()')", True),
        ("current_price * unix_timestamp(born)", True),
        ("unix_timestamp() - born", False),
        ("year(current_date) - born", False),
        ("rand() + 1", False),
        ("sum(n) OVER /* all */ ()", False),
        ("born >", False),
    ],
)
def test_a_clock_a_window_or_chance_makes_an_expression_unsteady(text, is_steady):
    assert sql.is_steady(text) == is_steady


def test_the_keys_of_a_query_are_the_columns_in_its_joins():
    query = "SELECT 'on x' FROM logs JOIN a USING (item) JOIN b ON author = writer WHERE n > 1"
    assert sql.join_keys(query) == ["item", "author", "writer"]


def test_sql_that_cannot_be_parsed_is_refused_with_a_remedy():
    with pytest.raises(InputError, match=r"how the label a uses its columns.* backticks"):
        sql.require_parsed("from > 1", "the label a")


def test_a_spec_without_sql_is_read_without_the_parser():
    program = (
        "import sys; from freshrank.spec import Spec; "
        "Spec(name='a', logs={'path': '/a'}, labels={'b': 'b'}, features={'numeric': ['n']}).mentioned_columns; "
        "sys.exit('sqlglot' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
