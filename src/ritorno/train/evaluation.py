"""Evaluation on the dev sets, after an epoch or as a job of its own, and the hooks around each pass."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace

from ritorno.data.loading.batch import Batch, Cursor
from ritorno.data.loading.loader import Loader
from ritorno.inference.search.options import SearchOptions
from ritorno.inference.search.results import load_references, score_results
from ritorno.inference.search.run import decode
from ritorno.runtime.metrics import LossAccumulator, StepOutput
from ritorno.runtime.model import ModelRunner
from ritorno.runtime.oom import run_with_oom_splits
from ritorno.runtime.passes import PassCallback, PassInfo, split_pass
from ritorno.runtime.unalignable import UnalignableCounter
from ritorno.system.errors import ConfigError
from ritorno.system.log import log
from ritorno.system.rank import get_current_rank
from ritorno.system.signatures import adapt_callback
from ritorno.text.scoring import Score
from ritorno.train.options import TrainOptions


class EpochHooks:
    """Calls the user's `epoch_start` and `epoch_end`."""

    def __init__(self, options: TrainOptions, model: ModelRunner) -> None:
        self._model = model
        self._functions = {
            name: adapt_callback(function, name, "epoch", "step", "model", "dataset_name", "resumed")
            for name, function in (("epoch_start", options.epoch_start), ("epoch_end", options.epoch_end))
            if function
        }

    def call(self, hook: str, dataset_name: str, step: int, *, resumed: bool = False) -> None:
        """Call the hook named `hook`, if the config has it, with freshly seeded random generators."""
        model, function = self._model, self._functions.get(hook)
        if function is None:
            return
        model.reseed(hook, dataset_name, model.epoch)
        with model.context():
            model.begin_step(train_flag=dataset_name == "train", step=step)
            function(epoch=model.epoch, step=step, model=model.module, dataset_name=dataset_name, resumed=resumed)
        model.serve_ranks()


class Evaluator:
    """Computes the losses of `train_step` on dev sets. `loaders` holds the sets by name."""

    def __init__(self, model: ModelRunner, loaders: Mapping[str, Loader], options: TrainOptions) -> None:
        self._model, self._loaders, self._options = model, loaders, options
        self._train_step = adapt_callback(options.train_step, "train_step", "model", "extern_data")
        self._hooks = EpochHooks(options, model)
        self._inputs = {name: model.make_input_builder(loader, with_targets=True) for name, loader in loaders.items()}

    def score(
        self,
        name: str,
        callback: PassCallback,
        *,
        label: str | None = None,
        check_stop: Callable[[], None] = lambda: None,
    ) -> LossAccumulator:
        """Return the losses over the dataset `name`, summed over all ranks, and log them under `label`.

        `check_stop` is called between batches. It may raise to stop the pass.
        """
        model, loader = self._model, self._loaders[name]
        title = f"Epoch {model.epoch} {label or name}"
        scores = LossAccumulator()
        unalignable = UnalignableCounter()

        def run(batch: Batch) -> LossAccumulator:
            output = StepOutput.from_run_ctx(model.run(self._train_step, self._inputs[name], batch))
            unalignable.add(batch.tags, output.alignable)
            return output.to_accumulator(with_exp=self._options.calculate_exp_loss)

        def score_batch(batch: Batch, number: int) -> LossAccumulator:
            model.reseed(name, model.epoch, number)
            batch_scores = LossAccumulator()
            for part in run_with_oom_splits(run, batch):
                batch_scores.add(part)
            if get_current_rank().count > 1:  # Ranks exchange their scores on the host.
                return LossAccumulator(batch_scores.read_totals())
            return batch_scores

        with model.scope(training=False):
            self._hooks.call("epoch_start", name, model.step)
            with (
                callback(PassInfo(title, model.device)) as on_batch,
                closing(split_pass(loader, Cursor(model.epoch), score_batch, after_work=model.serve_ranks)) as results,
            ):
                check_stop()
                for batch_scores, batch in results:
                    scores.add(batch_scores)
                    if batch:
                        on_batch(batch, batch_scores, scores)
                    check_stop()
        log.info("%s: %s", title, scores)
        unalignable.report(title)
        self._hooks.call("epoch_end", name, model.step)
        return scores


class DevSearch:
    """Runs the search of `search_each_epoch` on dev sets. `loaders` holds the sets by name.

    The constructor raises `ConfigError` for missing references, so that no epoch is trained first. `latest` has each
    set's most recent score, with its epoch.
    """

    def __init__(self, options: SearchOptions, loaders: Mapping[str, Loader]) -> None:
        self.loaders, self.metric = loaders, options.search_metric
        self.latest: dict[str, tuple[int, Score]] = {}
        self._options = replace(options, search_references=load_references(options))
        for name, loader in loaders.items():
            if options.search_references is None and options.search_target not in loader.dataset.spec:
                raise ConfigError(
                    f"search_each_epoch needs references, but the dataset {name!r} has no {options.search_target!r}. "
                    f"Set search_target to one of {', '.join(loader.dataset.spec)}, or set search_references."
                )

    def score(
        self,
        model: ModelRunner,
        name: str,
        callback: PassCallback,
        *,
        label: str | None = None,
        check_stop: Callable[[], None] = lambda: None,
    ) -> float:
        """Search the dataset `name`, log the score under `label`, and return it.

        `check_stop` is called after each sequence. Raise `ConfigError` if all references are empty.
        """
        model.reseed("search", name, model.epoch)
        results = []
        with closing(decode(model, self.loaders[name], self._options, callback)) as decoded:
            for result in decoded:
                results.append(result)
                check_stop()
        score = score_results(results, self._options)
        if score is None:
            raise ConfigError(f"search_each_epoch needs references, but all in the dataset {name!r} are empty.")
        log.info("Epoch %d %s: %s", model.epoch, label or name, score)
        self.latest[label or name] = model.epoch, score
        return score.score
