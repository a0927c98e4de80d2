"""From batches to updates.

An update's batches are kept until it is made, so that they can be run again: in parts if memory runs out, and under
watch if a value is not finite.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch

import ritorno.frontend as rf
from ritorno.data.batching import Batch, BatchOptions
from ritorno.distributed import autograd as ranks
from ritorno.distributed.collectives import is_lost_peer
from ritorno.runtime.compile import compiled
from ritorno.runtime.cuda_graph.capturer import GraphCapturer
from ritorno.runtime.cuda_graph.options import GraphOptions
from ritorno.runtime.inputs import InputBuilder
from ritorno.runtime.metrics import LossAccumulator
from ritorno.runtime.model import ModelRunner
from ritorno.runtime.oom import halves
from ritorno.system.callbacks import with_keywords
from ritorno.system.errors import UserError, brief
from ritorno.system.log import log, warn_once
from ritorno.system.memory import is_out_of_memory
from ritorno.system.ranks import own_rank
from ritorno.train.captured import CapturedSteps
from ritorno.train.nonfinite import diagnose_nonfinite
from ritorno.train.optim.updater import Updater
from ritorno.train.options import TrainOptions
from ritorno.train.strategies.base import Strategy
from ritorno.train.strategies.rank_batches import RankBatch

_NO_CAUSE = "Run again, the step has finite values only. A sum may overflow: try a lower learning_rate."
_NO_SPLITS = (
    "Ranks that talk within a step cannot split a batch. Lower batch_size, or use reduce_type 'grad_explicit' "
    "without synchronised batch norm."
)
_HOW_TO_SKIP = "To skip such updates, set num_allowed_consec_invalid_gradient_steps"


@dataclass
class _Step:
    """`parts` is the batch, or the pieces that it had to be cut into."""

    number: int
    turn: RankBatch
    ends_update: bool
    parts: list[Batch]
    scores: LossAccumulator = field(default_factory=LossAccumulator)

    def __str__(self) -> str:
        tags = [tag for part in self.parts for tag in part.tags.tolist()]
        return f"step {self.number}, on {brief(tags)}"


class TrainStep:
    """`scores` covers the updates that were made. `num_skipped` counts the non-finite ones since the last of those.

    Steps can be captured only with the `batching` that their shapes follow from.
    """

    def __init__(
        self,
        model: ModelRunner,
        updater: Updater,
        feed: InputBuilder,
        options: TrainOptions,
        team: Strategy | None = None,
        batching: BatchOptions | None = None,
    ) -> None:
        self.scores, self.num_skipped = LossAccumulator(), 0
        self._team = team or Strategy(model)
        self._unpooled: list[LossAccumulator] = []
        self._model, self._updater, self._feed, self._options = model, updater, feed, options
        self._train_step = with_keywords(options.train_step, "train_step", "model", "extern_data")
        self.graphs: CapturedSteps | None = None
        if batching and options.torch_cuda_graph is not None and options.torch_cuda_graph is not False:
            self.graphs = self._captured(GraphOptions.read(options.torch_cuda_graph), batching)
        if options.torch_compile is not False and not self.graphs:
            self._train_step = compiled(self._train_step, options.torch_compile)
        self._pending: list[_Step] = []
        self._running: tuple[_Step, int] | None = None  # and the index of its part
        self._restore_buffers: Callable[[], None] = lambda: None

    def _captured(self, options: GraphOptions, batching: BatchOptions) -> CapturedSteps | None:
        if options.capture and not GraphCapturer.works_on(self._model.device):
            warn_once('torch_cuda_graph has no effect on the CPU. With {"capture": False} it tries its fixed shapes.')
        elif not self._team.repeats_steps:
            warn_once("torch_cuda_graph has no effect if ranks talk within a step. Use reduce_type 'grad_explicit'.")
        else:
            if self._options.torch_compile is not False:
                warn_once("torch_compile has no effect beside torch_cuda_graph.")
            return CapturedSteps(options, self._model, self._updater, self._train_step, self._feed, batching)
        return None

    @property
    def num_pending(self) -> int:
        """How many batches have a gradient that no update has used yet."""
        return len(self._pending)

    def learn(self, batch: Batch, fed: tuple[bool, ...] = (True,)) -> LossAccumulator:
        """Returns the batch's own scores. `fed` tells which ranks have a batch of their own."""
        if self._options.num_allowed_consec_invalid_gradient_steps and not self._pending:
            self._restore_buffers = self._model.snapshot_buffers()
        if not batch.progress and self._updater.follows_progress:
            warn_once(
                "The training data does not know its length, so epoch_continuous stands still within an epoch. "
                "Give your dataset num_seqs or its sequences a complete_frac, or schedule by global_train_step."
            )
        ends_update = len(self._pending) + 1 >= self._updater.batches_per_update(batch.progress)
        step = _Step(self._model.step, RankBatch(batch, fed), ends_update, [batch])
        self._pending.append(step)
        self._add_gradient(step)
        if ends_update:
            self._update()
        self._model.step += 1
        self._updater.set_rate(batch.progress)
        return step.scores

    def end_epoch(self, num_steps: int) -> None:
        """As in RETURNN, the last batches are scored but not learned from, if they make no full update."""
        if len(self._pending) == num_steps:
            warn_once(
                f"An epoch has only {num_steps} batches, too few for accum_grad_multiple_step: nothing is learned."
            )
        if self._pending:
            self._accept(with_gradient=False)
        self._pool_scores()
        self._updater.drop_gradients()
        self.num_skipped = 0
        self._team.end_epoch(self._updater)

    def _update(self) -> None:
        if self._team.combine([step.turn for step in self._pending]):
            if own_rank().count > 1:  # Equal weights stay equal only under equal noise.
                self._model.reseed("update", self._model.step, self._team.has_own_weights and own_rank().index)
            self._pending[-1].scores.add(self._updater.prepare())
            if self._accept(with_gradient=True):
                self._updater.apply()
            else:
                self._updater.skip()
        else:
            self._pending = []
            self._updater.drop_gradients()
        self._team.updated(self._updater)
        if self._team.meets:
            self._pool_scores()

    def _pool_scores(self) -> None:
        for scores in self._team.pool(self._unpooled):
            self.scores.add(scores)
        self._unpooled = []

    def _add_gradient(self, step: _Step) -> None:
        """Memory may run out when a gradient is half added. Then the update's whole gradient is made anew."""
        earlier: list[_Step] = []
        while True:
            try:
                for each in earlier:
                    with self._leaving_buffers():
                        self._backward(each)
                self._backward(step)
                return
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if not self._team.repeats_steps:
                    raise UserError(f"Memory ran out at {step}. {_NO_SPLITS} The cause: {str(error)[:300]}") from None
                cause = str(error)
            assert self._running is not None
            culprit, index = self._running
            self._updater.drop_gradients()
            if self.graphs:
                self.graphs.release()
            culprit.parts[index : index + 1] = halves(culprit.parts[index], cause)
            earlier = self._pending[:-1]

    def _backward(self, step: _Step) -> None:
        self._running = step, 0
        if self.graphs and step.turn.is_own and all(len(each.parts) == 1 for each in self._pending):
            begin, with_exp = partial(self._begin, step, 0), self._options.calculate_exp_loss
            if scores := self.graphs.add_gradient(step.parts[0], step.number, begin, with_exp=with_exp):
                step.scores = scores
                return
        counts = self._count(step) if len(step.parts) > 1 else {}
        step.scores = LossAccumulator()

        def objective(index: int) -> torch.Tensor:
            ctx = self._run(step, index)
            if not step.turn.is_own:
                return ctx.total_loss().raw_tensor * 0
            step.scores.add(LossAccumulator.of(ctx.losses, with_exp=self._options.calculate_exp_loss))
            for name in counts.keys() & ctx.losses.keys():
                ctx.losses[name].count = counts[name]
            return ctx.total_loss().raw_tensor

        for index in range(len(step.parts)):
            loss = self._team.forward(partial(objective, index), ends_update=step.ends_update)
            try:
                self._updater.backward(loss)
            except RuntimeError as error:  # with none of the user's frames, it would pass for a bug of ours
                if is_out_of_memory(error) or is_lost_peer(error):
                    raise
                failure = UserError(f"The backward pass failed in epoch {self._model.epoch} at {step}: {error}")
                raise failure.with_traceback(error.__traceback__) from None

    def _count(self, step: _Step) -> dict[str, float]:
        """What each loss of the whole batch is divided by. A part's own count would give another update."""
        whole = LossAccumulator()
        for index in range(len(step.parts)):
            with torch.no_grad(), self._leaving_buffers():
                losses = self._run(step, index).losses
            whole.add(LossAccumulator.of(losses, with_exp=False))
            for name, loss in losses.items():
                if not (loss.loss.dims or loss.as_error or loss.use_normalized_loss) and loss.count == 1:
                    warn_once(
                        f"The loss {name!r} is one number, which is added up over the parts of a split batch. "
                        "If it is a mean, mark the sum, with custom_inv_norm_factor and use_normalized_loss."
                    )
        return {name: count for name, (_, count, _) in whole.state().items()}

    def _begin(self, step: _Step, index: int) -> None:
        self._running = step, index
        rank = own_rank().index
        self._model.reseed("train", self._model.epoch, step.number, index, *[rank] * bool(rank))
        ranks.set_idle(not step.turn.is_own)

    def _run(self, step: _Step, index: int) -> rf.RunCtx:
        self._begin(step, index)
        rf.init_train_step_run_ctx(train_flag=True, step=step.number, epoch=self._model.epoch)
        return self._model.run(self._train_step, self._feed, step.parts[index])

    @contextmanager
    def _leaving_buffers(self) -> Iterator[None]:
        restore = self._model.snapshot_buffers()
        try:
            yield
        finally:
            restore()

    def _accept(self, *, with_gradient: bool) -> bool:
        """Settle the pending batches. False means that they are skipped. On a GPU, this is a step's only wait."""
        steps, self._pending = self._pending, []
        is_strict = self._options.stop_on_nonfinite_train_score
        allowed = self._options.num_allowed_consec_invalid_gradient_steps
        checks_gradient = with_gradient and (allowed is not None or (is_strict and not self._updater.scales_loss))
        broken = [step for step in steps if not step.scores.are_finite()] if is_strict else []
        if is_strict and (heard := list(filter(None, self._team.hear(str(broken[0].scores) if broken else None)))):
            problem = f"The loss is not finite ({heard[0]})"
        elif checks_gradient and not math.isfinite(self._updater.gradient_norm()):
            problem, broken = "The gradient is not finite", steps
        else:
            self._unpooled += [step.scores for step in steps]
            self.num_skipped = 0
            return True

        self._restore_buffers()
        self.num_skipped += 1
        problem += f" in epoch {self._model.epoch}"
        if self.num_skipped <= (allowed or 0):
            where = " or ".join([name for names in self._team.hear(list(map(str, broken))) for name in names][:3])
            log.warning(
                "%s at %s. The update is skipped (%d of %d in a row).", problem, where, self.num_skipped, allowed
            )
            return False
        findings = [finding for finding in self._team.hear(self._explain(broken) if broken else None) if finding]
        step, cause = next((finding for finding in findings if finding[1]), findings[0])
        cause = cause or (_NO_CAUSE if self._team.runs_alone else "Without fsdp, the step is run again for its cause.")
        advice = f"That is {self.num_skipped} such updates in a row" if allowed else _HOW_TO_SKIP
        raise UserError(f"{problem} at {step}.\n{cause}\nThe weights were not changed by it. {advice}.")

    def _explain(self, steps: list[_Step]) -> tuple[str, str | None]:
        """The step that is at fault, and what it shows when it is run again with the same random numbers."""
        self._updater.drop_gradients()
        with ranks.alone():
            for step in steps if self._team.runs_alone else ():
                for index, part in enumerate(step.parts):
                    if cause := diagnose_nonfinite(partial(self._objective, step, index), part, self._model):
                        return str(step), cause
        return str(steps[-1]), None

    def _objective(self, step: _Step, index: int) -> torch.Tensor:
        return self._run(step, index).total_loss().raw_tensor
