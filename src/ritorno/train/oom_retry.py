"""`OOMRetry`: splits a training batch after an out-of-memory error (OOM), and keeps the whole batch's update."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from ritorno.frontend.run_ctx import Loss
from ritorno.runtime.metrics import LossAccumulator
from ritorno.runtime.oom import split_after_oom
from ritorno.system.errors import UserError, is_out_of_memory
from ritorno.system.log import warn_once
from ritorno.train.executor import Executor, MicroBatch
from ritorno.train.records import StepRecord

_NO_SPLITS = (
    "Ranks that communicate during a step cannot split a batch. Lower batch_size, or use reduce_type 'grad_explicit' "
    "without synchronised batch norm."
)


class OOMRetry:
    """Wraps an executor's `forward_backward`, and halves the batch until its parts fit into memory."""

    def __init__(self, executor: Executor, *, with_exp: bool) -> None:
        self._executor, self._with_exp = executor, with_exp
        self._running: tuple[StepRecord, int] | None = None  # The int is the index of the running part.

    def forward_backward(self, records: Sequence[StepRecord]) -> None:
        """Add the gradient of the last of an update's `records`, and fill in its scores.

        An OOM may leave a gradient half added, so the update's whole gradient is then computed again. Raise `UserError`
        if the batch cannot be split.
        """
        executor = self._executor
        earlier: Sequence[StepRecord] = ()
        while True:
            after_oom = any(len(record.parts) > 1 for record in records)
            try:
                for record in earlier:
                    with self._preserving_buffers():
                        self._run(record, after_oom)
                self._run(records[-1], after_oom)
                return
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                cause = str(error)
                if executor.strategy.communicates_in_step:
                    raise UserError(f"Memory ran out at {records[-1]}. {_NO_SPLITS} The cause: {cause[:300]}") from None
            executor.updater.drop_gradients()
            executor.release()
            self._split_running(cause)
            earlier = records[:-1]

    def _run(self, record: StepRecord, after_oom: bool) -> None:
        counts, means = self._count_losses(record) if len(record.parts) > 1 else (None, [])
        record.scores.totals, record.alignable = {}, []
        for index, part in enumerate(record.parts):
            self._running = record, index
            micro = part
            if after_oom:
                shares = dict.fromkeys(means, len(part.batch.tags) / len(record.batch.batch.tags))
                micro = replace(part, after_oom=True, loss_counts=counts, loss_shares=shares)
            output = self._executor.forward_backward(micro)
            record.alignable.append([] if part.is_idle else output.alignable)
            if not part.is_idle:
                record.scores.add(output.to_accumulator(with_exp=self._with_exp))
                record.objectives = output.objectives

    def _split_running(self, cause: str) -> None:
        assert self._running is not None
        record, index = self._running
        batches = [part.batch for part in record.parts]
        batches[index : index + 1] = split_after_oom(batches[index], cause)
        record.parts = [replace(record.parts[0], batch=batch, part=part) for part, batch in enumerate(batches)]

    def _count_losses(self, record: StepRecord) -> tuple[dict[str, float], list[str]]:
        """Return each loss's normaliser over the whole batch, and the names of the losses that are already means.

        Normalising each part by its own count would change the update, and so would adding up the parts' means.
        """
        whole, reduced = LossAccumulator(), set()
        for index, part in enumerate(record.parts):
            self._running = record, index
            losses = self._compute_losses(part)
            whole.add(LossAccumulator.from_losses(losses, with_exp=False))
            for name, loss in losses.items():
                if not (loss.loss.dims or loss.as_error or loss.use_normalized_loss) and loss.count == 1:
                    reduced.add(name)
        counts = {name: count for name, (_, count, _) in whole.read_totals().items()}
        return counts, self._find_means(record, sorted(reduced)) if reduced else []

    def _find_means(self, record: StepRecord, names: list[str]) -> list[str]:
        """Return the scalar losses among `names` that behave as means.

        A part's value of such a loss is closer to the mean of the values of its two halves than to their sum.
        """
        index = max(range(len(record.parts)), key=lambda index: len(record.parts[index].batch.tags))
        self._running, part = (record, index), record.parts[index]
        middle = len(part.batch.tags) // 2
        if not middle:
            warn_once(
                f"The loss {names[0]!r} is one number, which is added up over the single sequences of a split batch. "
                "If it is a mean, mark the sum, with custom_inv_norm_factor and use_normalized_loss."
            )
            return []
        whole = self._sum_losses(part, slice(None))
        first = self._sum_losses(part, slice(middle))
        second = self._sum_losses(part, slice(middle, None))
        sums = {name: first.get(name, 0.0) + second.get(name, 0.0) for name in names if name in whole}
        return [name for name, total in sums.items() if abs(whole[name] - total / 2) < abs(whole[name] - total)]

    def _sum_losses(self, micro: MicroBatch, rows: slice) -> dict[str, float]:
        losses = self._compute_losses(replace(micro, batch=micro.batch.take(rows)))
        return {name: float(loss.summed) for name, loss in losses.items()}

    def _compute_losses(self, micro: MicroBatch) -> Mapping[str, Loss]:
        with torch.no_grad(), self._preserving_buffers():
            return self._executor.forward(micro).losses

    @contextmanager
    def _preserving_buffers(self) -> Iterator[None]:
        restore = self._executor.model.snapshot_buffers()
        try:
            yield
        finally:
            restore()
