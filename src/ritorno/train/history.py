"""The learning-rate file: each epoch's rate and scores, as `{1: EpochData(learningRate=0.001, error={...}), ...}`.

Other tools evaluate it as Python, and read it while training goes on. Ritorno parses it.
"""

import ast
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ritorno.system.atomic import atomic_write, require_writable
from ritorno.system.errors import DataError, brief
from ritorno.system.log import warn_once
from ritorno.text.files import read_text

FORMAT = 1
MAX_BYTES = 256 << 20
_FORMAT_KEY = ":meta:ritorno_format"


@dataclass
class Epoch:
    """`values` holds scores such as "dev_loss_ce", and facts under keys that start with ":meta:"."""

    learning_rate: float
    values: dict[str, Any] = field(default_factory=dict)


class History:
    """An epoch's rate is the config's, unless the file already has one for it and no scores: that is a plan."""

    def __init__(
        self, path: Path | None, default_rate: float, rates: Sequence[float] | Mapping[int, float] | None
    ) -> None:
        self._path = path
        by_epoch = rates.items() if isinstance(rates, Mapping) else enumerate(rates or (), 1)
        self._rates = {0: default_rate, **dict(by_epoch)}
        self.epochs = read(path) if path is not None and path.exists() else {}
        if path is not None:
            require_writable(path)

    def start(self, epoch: int) -> float:
        """The rate of an epoch that is about to be trained. Scores of an earlier try at it are dropped."""
        rate = float(self._rates[max(number for number in self._rates if number <= epoch)])
        entry = self.epochs.get(epoch)
        if entry and not math.isclose(entry.learning_rate, rate) and not self.has_scores(epoch, "train"):
            warn_once(
                f"The file {self._path} plans the learning rate {entry.learning_rate:g} for epoch {epoch}, which wins "
                f"over the config's {rate:g}. To use the config's, delete the epochs without scores from that file."
            )
            rate = entry.learning_rate
        self.epochs[epoch] = Epoch(rate)
        return rate

    def has_scores(self, epoch: int, dataset_name: str) -> bool:
        return epoch in self.epochs and any(key.startswith(f"{dataset_name}_loss") for key in self.epochs[epoch].values)

    def record(self, epoch: int, dataset_name: str, scores: Mapping[str, float], **facts: Any) -> None:
        if epoch not in self.epochs:
            self.start(epoch)
        values = self.epochs[epoch].values
        values.update({f"{dataset_name}_loss_{name}": score for name, score in scores.items()})
        values.update({f":meta:{name}": fact for name, fact in facts.items()}, **{_FORMAT_KEY: FORMAT})
        if self._path is not None:
            write(self._path, self.epochs)


def write(path: Path, epochs: Mapping[int, Epoch]) -> None:
    lines = ["{"]
    for number, epoch in sorted(epochs.items()):
        lines.append(f"{number}: EpochData(learningRate={epoch.learning_rate!r}, error={{")
        lines += [f"{key!a}: {value!a}," for key, value in sorted(epoch.values.items())]
        lines.append("}),")
    with atomic_write(path) as file:
        file.write("\n".join([*lines, "}\n"]).encode())


def read(path: Path) -> dict[int, Epoch]:
    advice = "Mend it, or move it away to start a new one."
    try:
        if path.stat().st_size > MAX_BYTES:
            raise DataError(f"The learning-rate file {path} is over {MAX_BYTES >> 20} MiB. {advice}")
        epochs = _value(ast.parse(read_text(path).strip() or "{}", mode="eval").body)
    except SyntaxError as error:
        raise DataError(f"The learning-rate file {path}, line {error.lineno}: {error.msg}. {advice}") from None
    except (OSError, ValueError, RecursionError, MemoryError) as error:
        raise DataError(f"Cannot read the learning-rate file {path}: {error}. {advice}") from None
    if not isinstance(epochs, dict) or not all(isinstance(k, int) and isinstance(v, Epoch) for k, v in epochs.items()):
        raise DataError(f"{path} is no learning-rate file: it holds {brief(epochs)}. {advice}")
    if any(epoch.values.get(_FORMAT_KEY, FORMAT) != FORMAT for epoch in epochs.values()):
        raise DataError(f"{path} was written by a newer Ritorno. Upgrade to read it.")
    return epochs


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id="nan" | "inf" as name):
            return float(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand) if isinstance(number := _value(operand), (int, float)):
            return -number
        case ast.Dict(keys=keys, values=values) if all(isinstance(key, ast.Constant) for key in keys):
            return {_value(key): _value(value) for key, value in zip(keys, values, strict=True)}
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item) for item in items]
        case ast.Call(func=ast.Name(id="float") | ast.Attribute(value=ast.Name(id="np")), args=[argument]):
            if isinstance(number := _value(argument), (int, float)) or number in ("nan", "inf", "-inf"):
                return float(number) if isinstance(number, str) else number
        case ast.Call(func=ast.Name(id="EpochData"), args=[], keywords=keywords):
            given = {keyword.arg: _value(keyword.value) for keyword in keywords}
            rate, scores = given.pop("learningRate", None), given.pop("error", None) or {}
            if isinstance(rate, (int, float)) and isinstance(scores, dict) and not given:
                return Epoch(float(rate), scores)
    text = ast.unparse(node) if node else ""
    raise SyntaxError(f"{brief(text)} is no number, text, dict or EpochData", ("", getattr(node, "lineno", 1), 0, ""))
