import io

import pytest
from returnn.config import Config, get_global_config, set_global_config
from returnn.torch.engine import Engine

import ritorno.frontend as rf
from ritorno.system.errors import UserError
from tests.train.project import CONFIG, INTERRUPTIBLE
from tests.train.scripts import train_and_forward


def test_a_script_gets_what_the_command_line_does(project, cli):
    (epoch, step, rate, _), best = train_and_forward(project.folder)
    assert (epoch, step, rate) == (3, project.checkpoint("model.003.pt")["step"], 0.02)
    weights, _ = project.result()
    project.clear()
    cli("config.py", "++num_epochs", 3)
    cli("forward", "config.py", "++num_epochs", 3)
    assert project.result()[0] == weights
    assert best == {tag: outputs["best"] for tag, outputs in project.outputs().items()}


def test_a_signal_saves_and_the_same_engine_goes_on(project):
    config = Config({"at": 13})
    config.load_file(io.StringIO(CONFIG + INTERRUPTIBLE))
    engine = Engine(config)
    engine.init_train_from_config()
    with pytest.raises(KeyboardInterrupt):
        engine.train()
    assert project.checkpoint("model.resume")["step"] == engine.global_train_step == 14
    with pytest.raises(UserError, match="Call init_train_from_config"):
        engine.train()
    engine.init_train_from_config()
    engine.train()
    engine.eval_model()
    assert [event[2] for event in project.events() if event[:2] == ("step", True)] == list(range(20))
    assert project.events().count(("end", "dev", 2, 20)) == 2


def test_a_global_config_puts_its_switches_in_force():
    config = Config({"rf_dropout_broadcast": False, "sizes": (1, 2)})
    set_global_config(config)
    try:
        assert (get_global_config(), rf.dropout_broadcast_default()) == (config, False)
    finally:
        set_global_config(None)
    assert rf.dropout_broadcast_default()
    assert (config.int_list("sizes"), config.is_true("sizes"), config.get_of_type("sizes", dict, 7)) == (
        [1, 2],
        True,
        7,
    )
