import importlib
import subprocess
import sys

import pytest

import ritorno
from ritorno.compat.names import MODULES, SAME_MODULES


def test_returnn_gives_the_very_objects_of_ritorno():
    import returnn
    import returnn.frontend as rf
    from returnn.frontend.encoder.conformer import ConformerEncoder
    from returnn.tensor.dim import Dim

    assert rf is ritorno.frontend
    assert ConformerEncoder is ritorno.frontend.encoder.conformer.ConformerEncoder
    assert Dim is returnn.tensor.Dim is ritorno.Dim
    assert returnn.forward_iface.ForwardCallbackIface is ritorno.ForwardCallbackIface
    assert ritorno.frontend.__spec__.name == "ritorno.frontend"


@pytest.mark.parametrize("name", [*MODULES, *SAME_MODULES])
def test_every_listed_name_is_there(name):
    module = importlib.import_module(name)
    assert all(hasattr(module, member) for member in module.__all__)
    assert not hasattr(module, "nothing")


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("import returnn.sprint.cache", "returnn.sprint is not supported by Ritorno"),
        ("from returnn.tensor import Dimm", "Did you mean returnn.tensor.Dim?"),
        ("from returnn.frontend.encoder import nothing", "'nothing'"),
        ("from returnn.frontend.nothing import x", "returnn.frontend.nothing is not supported"),
    ],
)
def test_an_unknown_name_is_an_import_error_that_names_it(statement, message):
    with pytest.raises(ImportError, match=message):
        exec(statement, {})


def run(code, folder):
    return subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True, check=False)


def test_there_is_no_returnn_before_activation_and_no_torch_after(tmp_path):
    code = """
import importlib.util, sys, ritorno
assert importlib.util.find_spec("returnn") is None
ritorno.compat.activate(); ritorno.compat.activate()
from returnn.tensor import Dim
from returnn.datasets.util.vocabulary import Vocabulary
assert "torch" not in sys.modules
"""
    assert run(code, tmp_path).stderr == ""


def test_activation_after_the_real_one_was_imported_is_refused(tmp_path):
    (tmp_path / "returnn.py").write_text("")
    assert "RETURNN is already imported" in run("import returnn, ritorno; ritorno.compat.activate()", tmp_path).stderr
