"""Values as text, and back."""

import ast
import pprint
from typing import Any

import numpy as np

from ritorno.text.literals import parse_literal, read_dict


class _Printer(pprint.PrettyPrinter):
    def format(self, value: Any, context: Any, maxlevels: int, level: int) -> tuple[str, bool, bool]:
        if isinstance(value, np.ndarray):  # Its repr would leave most of a large one out.
            return f"numpy.array({value.tolist()}, dtype=numpy.{value.dtype})", True, False
        return super().format(value.item() if isinstance(value, np.generic) else value, context, maxlevels, level)


def pformat(obj: Any) -> str:
    """Python source for `obj`, with dicts in their own order, and a line end."""
    return _Printer(width=120, sort_dicts=False).pformat(obj) + "\n"


def literal_eval(s: str | bytes) -> Any:
    return ast.literal_eval((s.decode() if isinstance(s, bytes) else s).removeprefix("\ufeff").strip())


def load_json(filename: str | None = None, content: str | None = None) -> Any:
    """A file holds a dict, and may have comments."""
    return read_dict(filename) if filename else parse_literal(content or "", "The JSON text")
