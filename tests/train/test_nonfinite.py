"""Infinite values and NaN: in a training, and in any function."""

import io
import math
import re

import pytest
import torch
from torch.nn import functional

import ritorno
from tests.support.project import FAULTY, INTERRUPTIBLE, NAN_GRADIENT, NAN_LOSS


@pytest.mark.parametrize(
    ("fault", "problem", "cause"),
    [
        (NAN_LOSS, "The loss is not finite (ce nan)", "nan in aten.mul"),
        ("loss = rf.exp(loss + 100)", "The loss is not finite (ce inf)", "inf in aten.exp"),
        (NAN_GRADIENT, "The gradient is not finite", "aten.div.Tensor, in the backward pass of SqrtBackward0"),
        ("loss.raw_tensor.register_hook(lambda grad: grad / 0)", "The gradient is not finite", "aten.div"),
        ("loss = loss / rf.dropout(rf.ones(loss.dims), 0.5)", "The loss is not finite", "inf in aten.div"),
    ],
)
def test_the_step_its_sequences_and_the_users_line_are_named(project, cli, fault, problem, cause):
    project.configure(FAULTY.format(fault))
    output = cli("config.py", code=1)
    assert re.match(rf"Error: {re.escape(problem)}.* in epoch 2 at step 19, on \['line-", output)
    assert cause in output
    assert fault in output
    assert len(output.splitlines()) <= 10
    assert project.files() == ["model.001.opt.pt", "model.001.pt"]
    cli("config.py", "++bad", "[]")


def test_the_faulty_batch_of_an_accumulated_update_is_found(project, cli):
    project.configure(FAULTY.format(NAN_GRADIENT) + "accum_grad_multiple_step = 5")
    assert "at step 6, on" in cli("config.py", "++bad", "[6]", code=1)


def test_a_broken_input_is_named_with_its_sequence(project, cli):
    project.configure("""
import numpy
rows = [{"data": numpy.full((3, 6), value, "float32")} for value in (1, 2, numpy.nan, 3)]
train, dev = {"class": "StaticDataset", "data": rows}, None
extern_data = {"data": {"dims": [batch_dim, time, width]}}
def train_step(*, model, extern_data):
    model.output(extern_data["data"]).mark_as_loss("sum")
""")
    assert "'seq-2' has a value in 'data'" in cli("config.py", code=1)


@pytest.mark.parametrize("fault", [NAN_LOSS, NAN_GRADIENT, "loss = model.norm(model.embed(extern_data['data']) / 0)"])
def test_a_bounded_number_of_updates_is_skipped_without_trace(project, cli, fault):
    project.configure(FAULTY.format(fault) + "num_allowed_consec_invalid_gradient_steps = 2")
    assert cli("config.py", "++bad", "[3, 4, 6, 7]").count("The update is skipped") == 4
    assert project.checkpoint("model.002.opt.pt")["optimizer"]["state"][0]["step"] == 16
    assert all(math.isfinite(score) for epoch in project.history().values() for score in epoch.scores.values())
    project.clear()
    assert "That is 3 such updates in a row" in cli("config.py", "++bad", "[3, 4, 5]", code=1)


@pytest.mark.parametrize("saving", ["", "save_interval_steps = 1"])
def test_unchecked_weights_are_still_never_saved(project, cli, saving):
    project.configure(FAULTY.format(NAN_GRADIENT) + f"stop_on_nonfinite_train_score = False\n{saving}")
    assert "The parameter embed.weight is not finite in epoch 2" in cli("config.py", code=1)
    assert "model.002.pt" not in project.files()
    cli("config.py", "++bad", "[]")


def test_a_mask_among_the_weights_is_no_fault(project, cli):
    project.configure("""
def get_model():
    net = Net()
    net.mask = rf.Parameter([width], auxiliary=True, initial=float("-inf"))
    return net
""")
    assert "Saved run/model.002.pt" in cli("config.py")


def search(func, **options):
    file = io.StringIO()
    ritorno.debug_inf_nan(func, file=file, report_every_op_call=False, **options)
    return file.getvalue()


def test_operations_with_legitimate_nonfinite_values_are_ignored():
    x = torch.randn(2, 3, 4, requires_grad=True)

    def sound():
        torch.full([1000], math.nan)  # so that the memory below may hold it
        scratch = torch.empty(1000)
        scratch[:2] = scratch[torch.tensor([5])] = 1
        torch.full([2], math.nan).double()
        mask = torch.tensor([0, 0, 0, -math.inf])
        masked = (x.masked_fill(x > 9, -math.inf) + mask).transpose(0, 1).contiguous()
        pooled = functional.max_pool1d(functional.pad(masked, (2, 0), value=-math.inf), 2)
        ctc = functional.ctc_loss(x.log_softmax(-1), torch.ones(3, 1, dtype=torch.long), [2] * 3, [1] * 3)
        return pooled.softmax(-1)[..., 1].sum() + ctc

    assert search(sound, with_grad=True) == "All values are finite.\n"


def test_every_tensor_of_a_nested_output_is_looked_at():
    tensors = [torch.ones(2), torch.zeros(2)]
    assert search(lambda: torch._foreach_log(tensors)).startswith("inf in aten._foreach_log.default\n")
    assert search(lambda: torch._foreach_log_(tensors)).startswith("inf in aten._foreach_log_.default\n")
    assert search(lambda: torch.var_mean(torch.tensor([1e30, -1e30]))).startswith("inf in aten.var_mean")


def test_a_cast_that_overflows_is_found():
    assert search(lambda: torch.tensor(1e6).half()).startswith("inf in aten._to_copy")


def test_the_first_operation_comes_with_its_line_and_the_others_on_request(capsys):
    def faulty():
        logs = torch.zeros(2).log()
        return (logs - logs) * 2

    assert re.fullmatch(r"inf in aten.log.default\n.*, in faulty\n +logs = torch.zeros\(2\).log\(\)\n", search(faulty))
    assert re.findall(r"^(\w+) in aten", search(faulty, stop_reporting_after_first_inf_nan=False), re.M) == [
        "inf",
        "nan",
    ]
    ritorno.debug_inf_nan(faulty)
    assert capsys.readouterr().out.startswith("aten.zeros.default\naten.log.default\n")


def test_the_finding_is_printed_if_the_function_raises_or_runs_backward_itself(capsys):
    with pytest.raises(ValueError, match="NaN"):
        ritorno.debug_inf_nan(lambda: int((-torch.ones(())).log()))
    assert "nan in aten.log" in capsys.readouterr().out
    zero = torch.zeros((), requires_grad=True)
    assert "backward pass of SqrtBackward" in search(lambda: zero.sqrt().backward(), with_grad=True)


def test_an_infinite_input_is_traced_if_nothing_else_explains_the_result():
    given = torch.tensor([math.inf])
    assert search(lambda: given + 1).startswith("inf in aten.add.Tensor, from an input that held it already")


CTC = f"""
def train_step(*, model, extern_data, **_):
    labels, frames = extern_data["data"], Dim(num_frames)
    logits = rf.expand_dim(rf.gather(model(labels), indices=0, axis=time), frames)
    logits, _ = rf.pad(logits, axes=[words], padding=[(0, 1)], out_dims=[words + 1], value=0)
    logits.feature_dim = words + 1
    rf.ctc_loss(
        logits=logits, targets=labels, input_spatial_dim=frames, targets_spatial_dim=time, blank_index=5
    ).mark_as_loss("ctc")
    if other:
        rf.square(logits).mark_as_loss("other", **other)
{INTERRUPTIBLE}
num_frames, other = 5, None
"""


@pytest.mark.parametrize("other", [None, {"as_error": True}, {"scale": 0}])
def test_a_training_stops_if_no_target_fits_and_no_other_loss_is_minimised(project, cli, other):
    project.configure(CTC + f"num_frames, other = 1, {other}")
    assert "all 40 targets are too long for their input, so nothing is learned" in cli("config.py", code=1)
    assert not list(project.folder.glob("run/model.0*"))


def test_a_training_without_any_fitting_target_goes_on_with_another_loss(project, cli):
    project.configure(CTC + "num_frames, other, num_epochs, batch_size, max_seqs = 1, {'scale': 0.5}, 1, None, 20")
    cli("config.py", "++at", 1, code=143)  # This is the last step, so the next job runs none.
    assert "all 40 targets are too long for their input, so the model learns only from 'other'." in cli("config.py")
    assert (project.folder / "run/model.001.pt").exists()


def test_ctc_targets_that_do_not_fit_are_counted_across_a_resume(project, cli):
    project.configure(CTC)
    cli("config.py", "++at", 4, code=143)
    output = cli("config.py")
    for name in "train", "dev":
        lines = (project.folder / f"{name}.txt").read_text().splitlines()
        unfit = sum(len(line.split()) > 5 for line in lines)
        assert f"Warning: Epoch 1 {name}: {unfit} of {len(lines)} targets are too long" in output
        named = re.findall(r"line-(\d+)", re.search(f"Epoch 1 {name}: .* such as .*", output)[0])
        assert [len(lines[int(number)].split()) > 5 for number in named] == [True] * min(unfit, 3)


def test_corrupted_running_statistics_do_not_mislead_the_search(project, cli):
    project.configure(FAULTY.format("loss = model.norm(rf.log(model.embed(extern_data['data']) - 9))"))
    assert "Run again, the step first has nan in aten.log" in cli("config.py", code=1)
