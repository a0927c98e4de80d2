"""Parsing a `network` dict into one flat table of nodes, in which subnetworks and the units of loops are inlined."""

import dataclasses
import functools
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ritorno.compat.network import node as kinds
from ritorno.compat.network.expressions import REPLACEMENT_ADVICE, LengthLimit
from ritorno.compat.network.layers import LAYERS, control, dense
from ritorno.compat.network.namespace import Namespace, list_sources
from ritorno.compat.network.node import CommonOptions, Node, Reference, get_step_index_name
from ritorno.compat.network.options import OptionReader
from ritorno.dims import Tensor
from ritorno.system.errors import ConfigError, did_you_mean, find_closest, short_repr

NOISE_OPTIONS = "param_variational_noise", "param_dropout", "param_dropout_min_ndim"
"""The options that a config may set for the parameters of all layers."""

_WITHOUT_SOURCES = "generic_attention", "switch", "constant", "variable"
_INPUT_OPTIONS = "dropout", "dropout_noise_shape", "dropout_axis", "dropout_on_forward"
_WITH_SEPARATE_SOURCES = "combine", "eval", "compare", "dot", "rf"
_INITIAL_VALUES = {None: 0, "zeros": 0, "ones": 1}


@dataclass(frozen=True, kw_only=True)
class NetworkSettings:
    """The options of a config, other than `network`, that decide what a network computes.

    `outputs` names the layers that are needed besides those with a loss.
    """

    extern_data: Mapping[str, Any]
    default_input: str = "data"
    target: str = "classes"
    behavior_version: int = 0
    outputs: Sequence[str] = ()
    param_variational_noise: float | None = None
    param_dropout: float | None = None
    param_dropout_min_ndim: int | None = None


@dataclass
class Graph:
    """The nodes by name, the node of each of the `outputs`, and each loop's `max_seq_len` with the nodes it reads."""

    nodes: dict[str, Node] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    limits: dict[str, tuple[LengthLimit, Sequence[str]]] = field(default_factory=dict)
    files_to_load: dict[str, Any] = field(default_factory=dict)
    """The `load_on_init` of each subnetwork, by its scope."""


def _declare_loop(
    *,
    unit: Mapping[str, Any],
    max_seq_len: Any = None,
    size_target: str | None = None,
    include_eos: bool = False,
    optimize_move_layers_out: bool = True,
) -> None:
    """Declare the options of a `rec` layer whose unit is a dict."""


def _declare_subnetwork(
    *, subnetwork: Mapping[str, Any], concat_sources: bool = True, load_on_init: Any = None
) -> None:
    """Declare the options of a `subnetwork`."""


class GraphBuilder:
    """Builds the nodes that the outputs and the losses need. As in RETURNN, the other layers are not read."""

    def __init__(self, network: Mapping[str, Any], settings: NetworkSettings, templates: Mapping[str, Tensor]) -> None:
        self._root, self._settings, self._templates = Namespace(network), settings, templates
        self._graph = Graph()
        self._problems: list[str] = []
        self._pending: deque[tuple[Namespace, str]] = deque()
        self._seen: set[str] = set()
        layers = {name: options for name, options in network.items() if isinstance(options, Mapping)}
        self._registered = {options.get("register_as_extern_data"): name for name, options in layers.items()}

    def build(self) -> Graph:
        """Return the graph. Raise a `ConfigError` with one line for each mistake and each unsupported feature."""
        for name in self._settings.outputs:
            with self._make_reader(self._root, name).collect_errors():
                self._graph.outputs[name] = self._resolve(self._root, name)
        self._add_marked_layers(self._root)
        while self._pending:
            namespace, name = self._pending.popleft()
            reader = self._make_reader(namespace, name)
            with reader.collect_errors():
                self._build_layer(namespace, name, reader)
        if not self._problems:
            for node in list(self._graph.nodes.values()):
                self._link(node)
            _share_dropout(self._graph.nodes)
        if self._problems:
            raise ConfigError("\n".join(dict.fromkeys(self._problems)))
        return self._graph

    def _make_reader(self, namespace: Namespace, name: str) -> OptionReader:
        return OptionReader(namespace.get_path(name), self._problems, functools.partial(self._resolve, namespace))

    def _add_marked_layers(self, namespace: Namespace) -> None:
        for name, options in namespace.layers.items():
            if str(name).startswith("#") or not isinstance(options, Mapping):
                continue
            if re.match(r"extra(\.\w+)?:", str(name)):
                self._problems.append(f"The layer {name!r}: Ritorno does not support extra networks.")
            elif options.get("loss") or options.get("is_output_layer") or name in ("output", "end"):
                self._resolve(namespace, name)

    # References

    def _resolve(self, origin: Namespace, reference: str) -> str:
        """Return the node that `reference` names, and see that it gets built."""
        namespace, name = origin.find(reference)
        if name.startswith("prev:") or name == kinds.STEP_INDEX:
            if namespace.loop is None:
                raise ConfigError(f"it names {reference!r}, but is not in the unit of a `rec` layer.")
            if name == kinds.STEP_INDEX:
                return get_step_index_name(namespace.loop)
            source = self._resolve(namespace, name.removeprefix("prev:"))
            return self._add_helper(f"prev:{source}", kinds.PREVIOUS, control.shift_steps, [source], namespace.loop)
        if name not in namespace.layers and name.partition(":")[0] == "data":
            return self._resolve_data(namespace, name.partition(":")[2])
        namespace.get_options(name)
        path = namespace.get_path(name)
        if path not in self._seen:
            self._seen.add(path)
            self._pending.append((namespace, name))
        if namespace.loop in (None, origin.loop):
            return path
        self._resolve(self._root, str(namespace.loop))
        return self._add_helper(f"{path} in all steps", kinds.LOOP_OUTPUT, control.leave_loop, [path], None)

    def _resolve_data(self, namespace: Namespace, key: str) -> str:
        """Return the node of `data:key`. Within a layer's dict, that may be the layer's own input."""
        if namespace.parent is None:
            key = key or self._settings.default_input
            if key in self._registered:
                return self._resolve(namespace, self._registered[key])
            if key not in self._templates:
                raise ConfigError(f"extern_data has no {key!r}. {did_you_mean(key, self._templates)}")
            return self._add_helper(f"data:{key}", kinds.DATA, control.read_data, [], None, key=key)
        names = list_sources(namespace.options)
        if not namespace.options.get("concat_sources", True):
            by_key = {"": names[:1], "data": names[:1]} | {name: [name] for name in names}
            names = (by_key | {str(index): [name] for index, name in enumerate(names)}).get(key, [])
        elif key not in ("", "source" if namespace.is_loop else "data"):
            names = []
        sources = [self._resolve(namespace.parent, name) for name in names or [f"data:{key}"]]
        if not (names or namespace.is_loop):
            return sources[0]
        kind, function = (kinds.STEP_INPUT, control.enter_loop) if namespace.is_loop else ("copy", dense.copy)
        path = namespace.get_path(f"data:{key or ('source' if namespace.is_loop else 'data')}")
        self._add_helper(path, kind, function, sources, namespace.loop)
        if names:
            dropout = {name: namespace.options[name] for name in _INPUT_OPTIONS if name in namespace.options}
            self._graph.nodes[path].common = CommonOptions(**dropout)
        return path

    def _resolve_target(self, namespace: Namespace, target: str) -> str:
        is_layer = target.startswith("layer:") or target in namespace.layers
        if is_layer or namespace.parent is None or namespace.is_loop:
            return self._resolve(namespace, target.removeprefix("layer:") if is_layer else f"data:{target}")
        return self._resolve_target(namespace.parent, target)

    def _add_helper(
        self,
        name: str,
        kind: str,
        function: Callable[..., Tensor],
        sources: list[str],
        loop: str | None,
        **options: Any,
    ) -> str:
        node = Node(name=name, kind=kind, function=function, options=options, sources=sources, loop=loop)
        self._graph.nodes.setdefault(name, node)
        return name

    # Layers

    def _build_layer(self, namespace: Namespace, name: str, reader: OptionReader) -> None:
        given = dict(namespace.get_options(name))
        kind = str(given.pop("class", None))
        sources = []
        for source in list_sources(given, () if kind in _WITHOUT_SOURCES else ("data",)):
            with reader.collect_errors("from"):
                sources.append(self._resolve(namespace, source))
        given.pop("from", None)
        common, given = reader.read_common(given)
        node = Node(
            name=namespace.get_path(name),
            kind=kind,
            function=LAYERS.get(kind, dense.copy),
            common=self._inherit(namespace, common),
            sources=sources,
            loop=namespace.loop,
            scope=namespace.get_scope(name),
            loss=reader.read_loss(common),
        )
        self._graph.nodes[node.name] = node
        inner = namespace.enter(name)
        if inner:
            self._build_container(node, inner, given, reader)
        elif kind in LAYERS:
            node.options = reader.read(LAYERS[kind], _expand_initial_state(given), kind)
        else:
            close = find_closest(kind, LAYERS, 0.8)
            advice = f"Did you mean {close!r}?" if close else REPLACEMENT_ADVICE
            raise ConfigError(f"Ritorno has no layer class {kind!r}. {advice}")
        if isinstance(common.batch_norm, Mapping):
            options = reader.read(dense.batch_norm, common.batch_norm, "batch_norm")
            node.common = dataclasses.replace(node.common, batch_norm=options or True)
        with reader.collect_errors("reuse_params"):
            node.shared_scopes = _find_shared_scopes(namespace, common.reuse_params)
        with reader.collect_errors("initial_output"):
            if isinstance(common.initial_output, str) and common.initial_output not in (*_INITIAL_VALUES, "apply(0)"):
                initial = Reference(self._resolve(namespace, common.initial_output))
                node.common = dataclasses.replace(node.common, initial_output=initial)
        with reader.collect_errors("target"):
            self._set_target(node, namespace)

    def _inherit(self, namespace: Namespace, common: CommonOptions) -> CommonOptions:
        """Return `common` with the options that the enclosing layers and the config set for all parameters."""
        owners = namespace.list_owners()
        noise = {name: getattr(self._settings, name) for name in NOISE_OPTIONS if getattr(common, name) is None}
        return dataclasses.replace(
            common,
            L2=sum((owner.get("L2") or 0 for owner in owners), common.L2 or 0),
            trainable=common.trainable and all(owner.get("trainable", True) for owner in owners),
            **noise,
        )

    def _set_target(self, node: Node, namespace: Namespace) -> None:
        common = node.common
        needs_size = node.kind in ("linear", "softmax") and common.size is None and common.target is not None
        if not (needs_size or node.kind == "choice" or common.loss not in (None, "", "as_is")):
            return
        target = common.target or self._settings.target
        node.target = self._resolve_target(namespace, target)
        template = self._templates.get(target)
        if template is not None and template.dim and target not in namespace.layers:
            node.target_size = template.dim + (common.loss == "ctc")

    def _build_container(self, node: Node, inner: Namespace, given: Mapping[str, Any], reader: OptionReader) -> None:
        """Make `node` stand for the layer "output" of its dict. Its dropout belongs to that dict's input."""
        options = reader.read(_declare_loop if inner.is_loop else _declare_subnetwork, given, node.kind)
        inputs, node.sources = node.sources, [self._resolve(inner, "output")]
        node.common = dataclasses.replace(node.common, dropout=None)
        self._add_marked_layers(inner)
        if not inner.is_loop:
            node.function = dense.copy
            if options.get("load_on_init"):
                self._graph.files_to_load[inner.scope] = options["load_on_init"]
            return
        assert inner.parent is not None
        node.kind, node.function = kinds.LOOP_OUTPUT, control.leave_loop
        if not inputs or "end" in inner.layers:
            target = options.get("size_target") or node.common.target or self._settings.target
            inputs = [self._resolve_target(inner.parent, target)]
        self._add_helper(get_step_index_name(node.name), kinds.STEP_INDEX, control.make_step_index, [inputs[0]], None)
        if options.get("max_seq_len"):
            with reader.collect_errors("max_seq_len"):
                limit = LengthLimit(options["max_seq_len"])
                names = [self._resolve(inner.parent, name.removeprefix("base:")) for name in limit.layers]
                self._graph.limits[node.name] = limit, names

    def _link(self, node: Node) -> None:
        """Complete a node with what it needs to know of other nodes."""
        nodes = self._graph.nodes
        if node.kind == kinds.LOOP_OUTPUT:
            index = nodes[get_step_index_name(str(nodes[node.sources[0]].loop))]
            node.sources = [node.sources[0], index.name, *index.sources]
        elif node.kind == kinds.PREVIOUS:
            with self._make_reader(self._root, node.sources[0]).collect_errors("initial_output"):
                node.options["initial"] = self._find_initial_value(nodes[node.sources[0]])
        elif node.kind == "get_last_hidden_state":
            for source in node.sources:
                nodes[source].has_last_state = True

    def _find_initial_value(self, node: Node) -> Reference | float:
        nodes, initial = self._graph.nodes, node.common.initial_output
        if initial is None and node.kind == "subnetwork":
            return self._find_initial_value(nodes[node.sources[0]])
        if initial is None and "initial_h" in node.options:
            return node.options["initial_h"]
        if initial != "apply(0)":
            return initial if isinstance(initial, Reference | int | float) else _INITIAL_VALUES[initial]
        num_labels = nodes[node.sources[0]].target_size if len(node.sources) == 1 else None
        if num_labels is None or nodes[node.sources[0]].kind != "choice":
            raise ConfigError('"apply(0)" is only supported for a layer whose one source is a `choice`.')
        labels = self._add_helper(f"0 for {node.name}", "0", control.make_zero_labels, [], None, num_labels=num_labels)
        first = dataclasses.replace(node, name=f"{node.name} of 0", sources=[labels], loop=None, loss=None)
        nodes[first.name] = first
        return Reference(first.name)


def _share_dropout(nodes: dict[str, Node]) -> None:
    """Give layers with the same sources and dropout one input, as RETURNN does for the two directions of a BLSTM."""
    groups: dict[str, list[Node]] = {}
    for node in nodes.values():
        if node.common.dropout and node.kind not in _WITH_SEPARATE_SOURCES:
            options = [getattr(node.common, name) for name in _INPUT_OPTIONS]
            groups.setdefault(repr((node.loop, node.sources, options)), []).append(node)
    for first, *others in groups.values():
        if not others:
            continue
        name = f"{first.name}'s input"
        common = CommonOptions(**{option: getattr(first.common, option) for option in _INPUT_OPTIONS})
        nodes[name] = Node(
            name=name, kind="copy", function=dense.copy, common=common, sources=first.sources, loop=first.loop
        )
        for node in first, *others:
            node.sources, node.common = [name], dataclasses.replace(node.common, dropout=None)


def _expand_initial_state(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Turn an LSTM's `initial_state` into `initial_c` and `initial_h`. Any other state stays, and is refused."""
    state = given.get("initial_state")
    others = {name: value for name, value in given.items() if name != "initial_state"}
    if isinstance(state, list | tuple) and len(state) == 2:
        state = dict(zip("ch", state, strict=True))
    if isinstance(state, Mapping) and state.keys() == {"c", "h"}:
        return others | {f"initial_{key}": value for key, value in state.items() if value not in (0, "zeros")}
    return others if state == "zeros" else given


def _find_shared_scopes(namespace: Namespace, reuse: str | Mapping[str, Any] | None) -> dict[str, str | None]:
    """Return `Node.shared_scopes` for the option `reuse_params`."""

    def find_scope(entry: Any) -> str | None:
        if isinstance(entry, Mapping):
            if entry.keys() != {"reuse_layer"}:
                raise ConfigError(
                    f"{short_repr(entry)} is not supported. Give a layer's name, or a 'map' from parameters to such "
                    "names. The only supported `custom` function is tf.transpose of that layer's W."
                )
            entry = entry["reuse_layer"]
        if not entry:
            return None
        owner, name = namespace.find(entry)
        return owner.get_scope(name)

    if isinstance(reuse, Mapping) and reuse.keys() - {"auto_create_missing"} == {"map"}:
        return {name: find_scope(entry) for name, entry in reuse["map"].items()}
    return {"*": find_scope(reuse)} if reuse else {}
