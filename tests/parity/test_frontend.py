"""The same model code, weights and inputs under both frameworks: values, gradients, dims, dtypes and names."""

import pytest

from tests.frontend.cases import ALL_SETTINGS, MODULE_SETTINGS
from tests.frontend.harness import assert_same, observe


@pytest.mark.parametrize(("function", "version", "train"), ALL_SETTINGS)
def test_case(ritorno, returnn, function, version, train):
    assert_same(ritorno.call(observe, function, version, train), returnn.call(observe, function, version, train))


@pytest.mark.parametrize(("function", "version", "train"), MODULE_SETTINGS)
def test_module_under_autocast(ritorno, returnn, function, version, train):
    """bfloat16 has 8 bits, and fused ops round less often than RETURNN's."""
    sides = (side.call(observe, function, version, train, autocast=True) for side in (ritorno, returnn))
    assert_same(*sides, tolerance=0.06)
