"""All model cases, as pytest parameters."""

import pytest

from tests.frontend import module_cases, op_cases  # noqa: F401 (they register their cases)
from tests.frontend.harness import CASES

ALL_SETTINGS = [
    pytest.param(function, version, train, id=f"{name}-v{version}{'' if train else '-eval'}")
    for name, function in CASES.items()
    for version, train in function.settings
]
