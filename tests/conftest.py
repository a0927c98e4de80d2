import pytest
from hypothesis import settings

import ritorno.compat
from ritorno.dims.behavior import NEWEST, set_behavior_version
from ritorno.system.log import forget_warnings

ritorno.compat.activate()  # the model cases are written once, against `returnn`, for both frameworks

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fresh_process_state():
    forget_warnings()
    set_behavior_version(NEWEST)
