import pytest

from ritorno.train import captured
from tests.train.tape import TapeCapturer


@pytest.fixture
def tape(monkeypatch):
    """Puts the stand-in in the place of CUDA graphs. It counts the captures and the replays."""
    monkeypatch.setattr(captured, "GraphCapturer", TapeCapturer)
    TapeCapturer.captures = TapeCapturer.replays = 0
    return TapeCapturer
