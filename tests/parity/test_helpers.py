"""RETURNN's small helpers give the same under both frameworks."""

import pytest

from tests.compat.helper_cases import CASES


@pytest.mark.parametrize("case", CASES)
def test_helper(ritorno, returnn, tmp_path_factory, case):
    ours, theirs = (side.call(case, tmp_path_factory.mktemp(side.name)) for side in (ritorno, returnn))
    assert ours == theirs
