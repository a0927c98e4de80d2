"""A failure on one rank ends all ranks, with one short error message."""

import pytest

from tests.support.rank_configs import BASE, POISONED, TRANSFORMER

METHODS = [{}, {"fsdp": True}, {"reduce_type": "param", "param_sync_step": 5}]
# A rank that sleeps has nothing to finish before it exits.
SHORT_GRACE_PERIOD = "import ritorno.distributed.peer_monitor as monitor\nmonitor._SECONDS_TO_UNWIND = 0.5\n"


@pytest.mark.slow
@pytest.mark.parametrize("options", METHODS)
def test_an_error_on_one_rank_is_the_only_one_shown(project, ranks, options):
    project.configure(BASE + TRANSFORMER)
    output = ranks("++torch_distributed", options, "++at", 3, "++do", "1 / 0", count=3, code=1)
    account = output[output.index("Rank 1 has failed:") :]
    assert "ZeroDivisionError: division by zero" in account
    assert len(account.splitlines()) < 12
    assert "Traceback" not in output
    assert "connection" not in output.lower()


@pytest.mark.slow
def test_a_rank_that_waits_for_nothing_is_ended_too(project, ranks):
    project.configure(BASE + SHORT_GRACE_PERIOD + "def act(moment):\n    1 / 0 if rank else clock.sleep(10_000)\n")
    assert "Rank 1 has failed" in ranks(code=1)


@pytest.mark.slow
def test_a_mistake_of_all_ranks_is_shown_once(project, ranks):
    project.configure(BASE + "train['seq_orderin'] = 'random'")
    assert ranks(code=1, count=3).count("has no option 'seq_orderin'") == 1


@pytest.mark.slow
def test_a_hung_rank_is_named_by_the_timeout(project, ranks):
    project.configure(BASE + SHORT_GRACE_PERIOD + "torch_distributed = {'timeout_sec': 5}")
    output = ranks("++at", 2, "++do", "clock.sleep(10_000)", code=1)
    assert output.splitlines()[-1].startswith("Rank 0 timed out") and "timeout_sec" in output.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("options", METHODS)
def test_a_nan_on_one_rank_is_explained_or_skipped(project, ranks, options):
    project.configure(f"{BASE}{TRANSFORMER}{POISONED}torch_distributed, num_epochs = {options}, 1")
    output = ranks(code=1)
    assert output.count("The loss is not finite (ce nan) in epoch 1 at step 3") == 1
    assert ("Without fsdp" if options.get("fsdp") else "sqrt") in output
    assert ranks("++num_allowed_consec_invalid_gradient_steps", 1).count("The update is skipped") == 1


@pytest.mark.slow
def test_an_oom_splits_the_batch_where_ranks_can_do_that_alone(project, ranks):
    small = """
unlimited = plain_step
def plain_step(*, model, extern_data):
    if rank and len(extern_data["seq_tag"].raw_tensor) > 2:
        raise MemoryError
    unlimited(model=model, extern_data=extern_data)
"""
    project.configure(BASE + small + "num_epochs = 1")
    assert "use reduce_type 'grad_explicit'" in ranks(code=1)
    assert "Rank 1: A batch did not fit into memory" in ranks("++torch_distributed", {"reduce_type": "grad_explicit"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard_dat": True}, "has no option 'shard_dat'. Did you mean 'shard_data'?"),
        ({"reduce_type": "param"}, "needs a param_sync_step"),
        ({"fsdp": True, "reduce_type": "param"}, "fsdp excludes reduce_type 'param'"),
        ({"sync": []}, "does not support levels of `sync`"),
    ],
)
def test_wrong_options_are_refused_by_a_single_process_too(project, cli, options, message):
    assert message in cli("config.py", "++torch_distributed", options, code=1)


def test_options_without_effect_are_reported(project, cli):
    output = cli("config.py", "++torch_distributed", {"param_sync_step": 5}, "++num_epochs", 1)
    assert "param_sync_step has no effect with 'grad'" in output
    assert "torch_distributed has no effect on a single process" in output
