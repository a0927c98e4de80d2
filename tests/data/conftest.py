import pytest

from tests.data import corpora


@pytest.fixture(scope="session")
def examples(tmp_path_factory):
    return corpora.examples(tmp_path_factory.mktemp("examples"))
