import pytest
from hypothesis import settings

from ritorno.system.log import forget_warnings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fresh_warnings():
    forget_warnings()
