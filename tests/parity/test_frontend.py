"""The same model code, weights and inputs under both frameworks: values, gradients, dims, dtypes and names."""

import pytest

from tests.frontend.cases import ALL_SETTINGS
from tests.frontend.harness import assert_same, observe


@pytest.mark.parametrize(("function", "version", "train"), ALL_SETTINGS)
def test_case(ritorno, returnn, function, version, train):
    assert_same(ritorno.call(observe, function, version, train), returnn.call(observe, function, version, train))
