"""Every case away from the CPU: on a GPU if there is one, and always on a stand-in for one."""

import pytest
import torch

import ritorno.frontend as rf
from tests.frontend.harness import assert_same, observe
from tests.frontend.second_device import SecondDevice
from tests.frontend.test_padding import EVERY_CASE

# The stand-in has neither autocast nor memory of its own.
ON_STAND_IN = [
    function for function in EVERY_CASE if function.__name__ not in ("dtypes_under_autocast", "gradient_ops")
]


@pytest.mark.parametrize("function", ON_STAND_IN, ids=lambda function: function.__name__)
def test_nothing_is_left_on_the_wrong_device(function):
    train = function.settings[0][1]
    with rf.set_default_device_ctx("meta"), SecondDevice():
        remote = observe(function, 38, train)
    assert_same(remote, observe(function, 38, train))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_gpu_gives_the_cpus_results():
    for function in (function for function in EVERY_CASE if function.__name__ != "dtypes_under_autocast"):
        train = function.settings[0][1]
        with rf.set_default_device_ctx("cuda"):
            on_gpu = observe(function, 38, train)
        assert_same(on_gpu, observe(function, 38, train), tolerance=5e-3)
