"""pytest rewrites the assertions of the shared test classes too."""

import pytest

pytest.register_assert_rewrite("tests.include.state_contract", "tests.jobs.races")
