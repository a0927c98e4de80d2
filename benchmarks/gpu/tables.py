"""Prints the benchmark's figures as Markdown. `runs` maps names such as "ctc-ritorno-fast" to finished runs."""

import re

from benchmarks.gpu.scheduler import LOG

MISSING = "-"
MODES = "ritorno-default", "ritorno-fast", "returnn-default", "returnn-best"
HEADINGS = "Ritorno default", "Ritorno fast", "RETURNN default", "RETURNN best"
SPEED_UPS = {
    "Default over RETURNN's default": ("ritorno-default", "returnn-default"),
    "Fast over RETURNN's default": ("ritorno-fast", "returnn-default"),
    "Fast over RETURNN's best": ("ritorno-fast", "returnn-best"),
}
LOSSES = [
    ("`rf.ctc_loss`", "ctc", "torch", "torch_ctc"),
    ("`rf.full_sum_loss` of CTC", "full_sum", "torch", "torch_ctc"),
    ("`rf.transducer_loss`", "transducer", "torchaudio", "torchaudio_transducer"),
]


def print_training(runs, workloads):
    def figure(workload, mode, key):
        return (runs[f"{workload}-{mode}"].figures or {}).get(key)

    def start(workload, mode):
        started = figure(workload, mode, "started")
        return _cell(started and runs[f"{workload}-{mode}"].seconds_until(started), ".0f")

    def speed_up(workload, ours, theirs):
        """Epochs are compared, since packing may cut the same data into fewer batches."""
        epochs = [
            (figure(workload, mode, "ms") or 0) * (figure(workload, mode, "steps") or 0) for mode in (theirs, ours)
        ]
        return _ratio(*epochs)

    def step_time(workload, mode):
        ms = figure(workload, mode, "ms")
        return f"{ms:.1f} ({figure(workload, mode, 'steps')})" if ms else MISSING

    def table(title, headings, columns, cell):
        rows = [[f"`{workload}`", *(cell(workload, column) for column in columns)] for workload in workloads]
        _print_table(title, ["Workload", *headings], rows)

    table("Milliseconds a step (and steps an epoch)", HEADINGS, MODES, step_time)
    table("Speed-up of Ritorno", SPEED_UPS, SPEED_UPS.values(), lambda workload, pair: speed_up(workload, *pair))
    restart = [*HEADINGS, "Ritorno fast, restarted"], [*MODES, "ritorno-restart"]
    table("Seconds from the launch to the fifth step", *restart, start)
    table("Peak memory reserved, GiB", HEADINGS, MODES, lambda *run: _cell(figure(*run, "gib"), ".1f"))
    table("Training loss in the last epoch", HEADINGS, MODES, lambda *run: _last_losses(runs["-".join(run)]))


def print_losses(figures):
    rows = []
    for label, name, peer, peer_name in LOSSES:
        pair = figures[name], figures.get(peer_name, {})
        forms = {"ms": ".2f", "gib": ".2f", "value": ".0f"}
        ms, gib, value = (" / ".join(_cell(side.get(key), form) for side in pair) for key, form in forms.items())
        rows.append([label, peer, ms, _ratio(pair[1].get("ms"), pair[0]["ms"]), gib, value])
    headings = ["Loss", "Peer", "Milliseconds", "Speed-up", "Peak memory, GiB", "Sum of the losses"]
    _print_table("Sequence losses, forward and backward, as Ritorno / peer", headings, rows)


def print_warnings(run):
    """A kernel that has failed its check, or a block that was not compiled, changes what the figures mean."""
    lines = (run.folder / LOG).read_text(errors="replace").splitlines()
    for line in dict.fromkeys(line for line in lines if line.startswith("Warning: ")):
        print(f"\n{run.name}: {line}")


def _last_losses(run):
    """The same data and model give about the same loss in each mode."""
    if not run.figures or not (run.folder / "learning_rates").exists():
        return MISSING
    losses = dict(re.findall(r"'train_loss_(\w+)': ([-+.\w]+)", (run.folder / "learning_rates").read_text()))
    return ", ".join(f"{name} {float(losses[name]):.2f}" for name in ("ctc", "ce") if name in losses) or MISSING


def _cell(value, form):
    return MISSING if value is None else format(value, form)


def _ratio(theirs, ours):
    return f"{theirs / ours:.2f}x" if theirs and ours else MISSING


def _print_table(title, headings, rows):
    print(f"\n{title}:\n")
    for cells in headings, ["---"] * len(headings), *rows:
        print(f"| {' | '.join(cells)} |")
