"""`Network`: a `network` dict as an `rf` module, and `Plan`, which is all of it but the weights."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

import ritorno.frontend as rf
from ritorno.compat.network.graph import GraphBuilder, NetworkSettings
from ritorno.compat.network.interpreter import Program, Values, name_layer_in_errors
from ritorno.compat.network.layer import ParameterSpec, Pass
from ritorno.compat.network.node import DATA, Node
from ritorno.compat.network.search import make_search
from ritorno.dims import Dim, Tensor, behavior
from ritorno.dims.context import Behavior, ExecutionMode, step_context
from ritorno.dims.dim import set_lengths
from ritorno.dims.tensor import wrap
from ritorno.runtime.inputs import make_templates
from ritorno.search import Hypotheses
from ritorno.system.errors import ConfigError

_TRACE_FRAMES = 32


class _Tracer:
    """Gives zeros for any parameter that a layer asks for, and records the last request of each layer."""

    is_real = False

    def __init__(self) -> None:
        self.requests: dict[tuple[str, str], ParameterSpec] = {}

    def get_weight(self, spec: ParameterSpec) -> torch.Tensor:
        self.requests[spec.node.name, spec.name] = spec
        return torch.zeros(spec.shape, device="cpu")


class Plan:
    """A parsed network with its programs and the shapes of its parameters, which one pass over made-up data finds.

    `search_layer` is the layer to search, if the job searches. The constructor raises a `ConfigError` that lists what
    is wrong or unsupported.

    Attributes:
        loss_nodes: The nodes whose losses count in training and on dev sets.
        parameters: What the programs need, by name.
        training_parameters: The names of those that the losses and the outputs need without a search.
    """

    def __init__(self, network: Mapping[str, Any], settings: NetworkSettings, search_layer: str | None) -> None:
        self.settings = settings
        self._templates = make_templates("extern_data", settings.extern_data).data
        self.graph = graph = GraphBuilder(network, settings, self._templates).build()
        self.loss_nodes = [node for node in graph.nodes.values() if _has_training_loss(node)]
        needed = [name for node in self.loss_nodes for name in (node.name, node.target) if name]
        self.losses = Program(graph.nodes, needed)
        self.dumps = [node for node in graph.nodes.values() if node.kind == "hdf_dump"]
        self.outputs = Program(graph.nodes, [*graph.outputs.values(), *(node.name for node in self.dumps)])
        self.search = make_search(graph, graph.outputs[search_layer]) if search_layer else None
        self.parameters: dict[str, ParameterSpec] = {}
        # As in RETURNN, the model has the parameters of these layers in every task, so that all share its checkpoints.
        marked = [node.name for node in graph.nodes.values() if node.name == "output" or node.common.is_output_layer]
        for program in self.losses, self.outputs, Program(graph.nodes, [name for name in marked if name not in needed]):
            self._trace(program)
        self.training_parameters = set(self.parameters)
        if self.search:
            self._trace(self.search)

    def _trace(self, program: Callable[[Pass], object]) -> None:
        tracer = _Tracer()
        with self._make_up_data() as (data, batch):
            program(Pass(tracer, data, batch, torch.device("cpu"), self.settings.behavior_version))
        # The layer that owns a shared parameter decides its initial values and its L2.
        for spec in sorted(tracer.requests.values(), key=lambda spec: bool(spec.node.shared_scopes)):
            first = self.parameters.setdefault(spec.name, spec)
            if first.shape != spec.shape:
                raise ConfigError(
                    f"The layer {spec.node.name!r} needs the parameter {spec.name} as {list(spec.shape)}, but "
                    f"the layer {first.node.name!r} has it as {list(first.shape)}."
                )

    @contextmanager
    def _make_up_data(self) -> Iterator[tuple[Values, Dim]]:
        """Yield one sequence of zeros for each data key, and the batch dim, within a context of their own."""
        batch = next(iter(self._templates.values())).dims[0]
        dynamic = {dim for template in self._templates.values() for dim in template.dims if dim.is_dynamic()}
        set_lengths(batch, wrap(torch.tensor(1, dtype=torch.int32), ()), 1)
        for dim in dynamic - {batch}:
            set_lengths(dim, wrap(torch.tensor([_TRACE_FRAMES], dtype=torch.int32), (batch,)), _TRACE_FRAMES)
        context = {"behavior": Behavior(behavior.NEWEST), "mode": ExecutionMode(), "float_dtype": "float32"}
        try:
            with step_context(**context, device="cpu", run_ctx=None), torch.no_grad(), torch.random.fork_rng([]):
                templates = {key: each for key, each in self._templates.items() if each.dtype != "string"}
                yield {key: rf.zeros_like(template) for key, template in templates.items()}, batch
        finally:
            for dim in dynamic:
                dim.reset_eager()


def list_data_keys(program: Program) -> set[str]:
    """Return the keys of `extern_data` that a program reads."""
    return {node.options["key"] for node in program.nodes if node.kind == DATA}


def _has_training_loss(node: Node) -> bool:
    """Return whether a node's loss counts without a search. Then a `decide` would compare the target with itself."""
    return node.loss is not None and not node.common.only_on_search and node.kind != "decide"


class Network(rf.Module):
    """The model of a `network` dict. Its parameters have the names of RETURNN's variables, such as "output/W"."""

    is_real = True

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        for name, spec in sorted(plan.parameters.items()):
            parameter = rf.Parameter(
                [Dim(size) for size in spec.shape],
                auxiliary=spec.auxiliary,
                trainable=spec.node.common.trainable and not spec.auxiliary,
            )
            with name_layer_in_errors(spec.node.name):
                parameter.assign(wrap(spec.initialize(spec.shape), parameter.dims))
            vars(self)[name] = parameter

    def get_weight(self, spec: ParameterSpec) -> torch.Tensor:
        return vars(self)[spec.name].raw_tensor

    def __call__(self, extern_data: Mapping[str, Tensor]) -> Values:
        """Return the values of the output layers and of the `hdf_dump` layers, by name."""
        values = self.plan.outputs(self._begin_pass(extern_data))
        outputs = {name: values[node] for name, node in self.plan.graph.outputs.items()}
        return outputs | {node.name: values[node.name] for node in self.plan.dumps}

    def mark_losses(self, extern_data: Mapping[str, Tensor]) -> None:
        """Mark the loss of each layer under the layer's name, and in training the sum of all `L2` as "L2"."""
        run = self._begin_pass(extern_data)
        values = self.plan.losses(run)
        for node in self.plan.loss_nodes:
            if not (node.common.only_on_eval and run.is_training):
                with name_layer_in_errors(node.name):
                    node.loss.mark(node.name, values[node.name], values.get(node.target or ""))
        if run.is_training and self._decayed:
            weights = [(spec.node.common.L2 or 0.0, self.get_weight(spec).flatten()) for spec in self._decayed]
            terms = [factor * weight.dot(weight) for factor, weight in weights]
            rf.get_run_ctx().mark_as_loss(torch.stack(terms).sum(), "L2")
            rf.get_run_ctx().regularizers.add("L2")

    def search(self, extern_data: Mapping[str, Tensor]) -> Hypotheses:
        assert self.plan.search is not None
        return self.plan.search(self._begin_pass(extern_data))

    @functools.cached_property
    def _decayed(self) -> Sequence[ParameterSpec]:
        specs = self.plan.parameters.values()
        return [spec for spec in specs if spec.node.common.L2 and spec.node.common.trainable and not spec.auxiliary]

    def _begin_pass(self, extern_data: Mapping[str, Tensor]) -> Pass:
        first = next(iter(extern_data.values()))
        version, is_training = self.plan.settings.behavior_version, rf.get_run_ctx().train_flag
        return Pass(self, extern_data, first.dims[0], first.raw_tensor.device, version, is_training)
