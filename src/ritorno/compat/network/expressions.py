"""The strings of a `network` dict that are code: `eval`, `activation` and `max_seq_len`.

They are evaluated over a closed table of TensorFlow's functions, so that all unsupported names are known beforehand.
"""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ritorno.compat.network.axes import Axes, map_elements
from ritorno.compat.network.probabilities import Probabilities, safe_log, safe_log_raw
from ritorno.dims import Dim, Tensor
from ritorno.system.errors import ConfigError, DimError, short_repr

REPLACEMENT_ADVICE = (
    'If it has no parameters, write it with `rf`, as {"class": "rf", "function": ...} (docs/network-dicts.md).'
)

_MODULE_PREFIX = re.compile(r"^(tf|tf_compat|numpy|np)\.(compat\.)?(v1\.)?(nn\.|math\.|initializers\.)?|^math\.")
_ALLOWED_SYNTAX = (
    *(ast.Expression, ast.Constant, ast.Tuple, ast.List, ast.BinOp, ast.UnaryOp, ast.Compare, ast.keyword),
    *(ast.operator, ast.unaryop, ast.cmpop, ast.expr_context),
)


def _on_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a torch function, so that it also takes numbers as TensorFlow's do."""
    return lambda *values: function(*map(torch.as_tensor, values))


def _over_features(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wrap a reduction. The order of the other axes is not TensorFlow's, so it only applies to the last one."""

    def reduce(x: torch.Tensor, axis: Any = None, keepdims: bool = False, keep_dims: bool = False) -> torch.Tensor:
        if axis not in (-1, [-1]) or not (keepdims or keep_dims):
            raise ConfigError("a reduction in `eval` needs axis=-1 and keepdims=True. Use a `reduce` layer for others.")
        return function(x, -1, keepdim=True)

    return reduce


def _cast(x: Any, dtype: torch.dtype | str) -> torch.Tensor:
    return torch.as_tensor(x).to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)


_TORCH_NAMES = """abs ceil cos erf exp expm1 floor log log1p logical_and logical_not logical_or maximum minimum negative
    ones_like pow reciprocal relu round rsqrt selu sigmoid sign sin sqrt square tanh where zeros_like"""
FUNCTIONS: dict[str, Any] = {
    **{name: _on_tensors(getattr(torch, name)) for name in _TORCH_NAMES.split()},
    **{name: _over_features(getattr(torch, name[7:])) for name in ("reduce_sum", "reduce_mean", "reduce_logsumexp")},
    **{name: getattr(torch, name) for name in ("float32", "float64", "int32", "int64", "bool")},
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "truediv": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "neg": operator.neg,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "elu": F.elu,
    "gelu": F.gelu,
    "relu6": F.relu6,
    "silu": F.silu,
    "swish": F.silu,
    "softplus": F.softplus,
    "softsign": F.softsign,
    "log_sigmoid": F.logsigmoid,
    "stop_gradient": torch.Tensor.detach,
    "float": float,
    "int": int,
    "pi": math.pi,
    "inf": math.inf,
    "reduce_max": _over_features(torch.amax),
    "reduce_min": _over_features(torch.amin),
    "identity": lambda x: x,
    "constant": lambda value, dtype=None: torch.as_tensor(value) if dtype is None else _cast(value, dtype),
    "cast": _cast,
    "to_float": lambda x: _cast(x, torch.float32),
    "to_int32": lambda x: _cast(x, torch.int32),
    "clip_by_value": lambda t, clip_value_min, clip_value_max: t.clamp(clip_value_min, clip_value_max),
    "squared_difference": lambda x, y: (x - y) ** 2,
    "leaky_relu": lambda x, alpha=0.2: F.leaky_relu(x, alpha),
    "gelu2": lambda x: x * (1.702 * x).sigmoid(),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "safe_log": safe_log_raw,
    "where_bc": _on_tensors(torch.where),
}


def parse(text: str) -> ast.expr:
    """Return the syntax tree of an expression. Raise `ConfigError` if it is none."""
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError):
        raise ConfigError(f"{short_repr(text)} is not a Python expression.") from None


def get_short_name(tree: ast.AST) -> str:
    """Return a dotted name without its module, such as "relu" for `tf.nn.relu`."""
    return _MODULE_PREFIX.sub("", ast.unparse(tree))


def compile_function(tree: ast.expr, names: Mapping[str, Any], parameters: Sequence[str] = ()) -> Callable[..., Any]:
    """Return a function of `parameters` that evaluates `tree`. Raise `ConfigError` with all that `names` lacks."""
    resolver = _NameResolver({*names, *parameters})
    source = ast.unparse(resolver.visit(tree))
    if resolver.unknown:
        raise ConfigError(f"it uses {', '.join(resolver.unknown)}, which Ritorno does not have.")
    return eval(f"lambda {', '.join(parameters)}: {source}", {"__builtins__": {}, **names})


class _NameResolver(ast.NodeTransformer):
    """Replaces dotted names by their short names, and collects the `unknown` names and syntax."""

    def __init__(self, known: set[str]) -> None:
        self._known = known
        self.unknown: dict[str, None] = {}

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name | ast.Attribute) and get_short_name(node) in self._known:
            return ast.Name(get_short_name(node))
        if isinstance(node, (ast.Call, *_ALLOWED_SYNTAX)):
            return self.generic_visit(node)
        self.unknown[f"`{ast.unparse(node)[:80]}`"] = None
        return node


class Expression:
    """The option `eval`: elementwise arithmetic on `source(0)`, `source(1)` and so on, and on `constants`.

    The constructor raises `ConfigError` for any other code.
    """

    def __init__(self, code: Any, constants: Mapping[str, Any]) -> None:
        if not isinstance(code, str):
            raise ConfigError(f"it is {short_repr(code)}, which is TensorFlow code. {REPLACEMENT_ADVICE}")
        finder = _SourceFinder()
        tree = finder.visit(parse(code))
        self._inputs = finder.inputs
        numbers = {name: value for name, value in constants.items() if isinstance(value, int | float | str)}
        try:
            self._function = compile_function(tree, FUNCTIONS | numbers, list(self._inputs))
        except ConfigError as error:
            raise ConfigError(f"{error} {REPLACEMENT_ADVICE}") from None

    def __call__(self, sources: Sequence[Tensor], batch: Sequence[Dim]) -> Tensor:
        if not self._inputs or max(index for index, _ in self._inputs.values()) >= len(sources):
            raise ConfigError(f"`eval` must use some of its {len(sources)} sources, and no others.")
        inputs = [safe_log(sources[index]) if is_log else sources[index] for index, is_log in self._inputs.values()]
        return map_elements(self._function, inputs, batch)


class _SourceFinder(ast.NodeTransformer):
    """Replaces each `source(i)` and `safe_log(source(i))` by a name. `inputs` has its index, and if it is the log."""

    def __init__(self) -> None:
        self.inputs: dict[str, tuple[int, bool]] = {}

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_log = get_short_name(node.func) == "safe_log" and len(node.args) == 1 and not node.keywords
        match node.args[0] if is_log else node:
            case ast.Call(ast.Name("source"), [ast.Constant(int(index))], keywords):
                if all(each.arg in ("auto_convert", "enforce_batch_major") for each in keywords):
                    name = f"log_source_{index}" if is_log else f"source_{index}"
                    self.inputs[name] = index, is_log
                    return ast.Name(name)
        return self.generic_visit(node)


class Activation:
    """The option `activation`: a function's name, an expression of names such as "1 - sigmoid", or one of `x`.

    The constructor raises `ConfigError` for any other value.
    """

    def __init__(self, text: Any) -> None:
        if not isinstance(text, str):
            raise ConfigError(f"it is {short_repr(text)}, but must be the name of a function.")
        self.is_softmax, self.is_log = text in ("softmax", "log_softmax"), text == "log_softmax"
        self._function = None if text in ("", "none", "identity") else _compile_activation(text)

    def __call__(self, x: Tensor, batch: Sequence[Dim]) -> Tensor:
        if self.is_softmax:
            classes = Axes(x, batch).feature
            if classes is None:
                raise DimError("its softmax needs an input with features.")
            return Probabilities(lambda: x, x.dims, classes, is_log=self.is_log)
        return x if self._function is None else map_elements(self._function, [x], batch)


@functools.cache
def _compile_activation(text: str) -> Callable[[torch.Tensor], torch.Tensor]:
    with_calls = text if "(" in text else re.sub(r"\b[a-z_]\w*", r"\g<0>(x)", text)
    return compile_function(parse(with_calls), FUNCTIONS, ["x"])


class LengthLimit:
    """The option `max_seq_len`: a number, or an expression of `max_len_from("layer")` for each of `layers`."""

    def __init__(self, value: Any) -> None:
        text = str(value)
        self.layers = [name for _, name in re.findall(r"""max_len_from\((['"])(.*?)\1\)""", text)]
        self._function = compile_function(parse(text), FUNCTIONS, ["max_len_from"])

    def __call__(self, widths: Sequence[int]) -> int:
        """Return the limit, given the longest length of each of `layers`."""
        return int(self._function(dict(zip(self.layers, widths, strict=True)).__getitem__))
