"""`torch_compile`. What cannot be compiled runs as it is, and is reported."""

import logging
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from ritorno.system.errors import ConfigError
from ritorno.system.log import log, warn_once

MOST_VERSIONS = 8  # of one function, for shapes or branches that those before do not cover
_VARYING = r".*\.(_width|step|epoch)$"  # Dims and the run context are globals, whose ints would count as constants.


def compiled(step: Callable[..., Any], arguments: Mapping[str, Any] | bool) -> Callable[..., Any]:
    settings = {"dynamic": True, **(arguments if isinstance(arguments, Mapping) else {})}
    name, mode, options = settings.pop("backend", "inductor"), settings.pop("mode", None), settings.pop("options", None)
    try:  # torch.compile keeps the backend that it makes of these to itself, so this makes the same.
        make = torch._TorchCompileInductorWrapper if name == "inductor" else partial(torch._TorchCompileWrapper, name)
        step = torch.compile(step, backend=_falling_back(make(mode, options, settings["dynamic"])), **settings)
    except (TypeError, RuntimeError) as error:
        raise ConfigError(f"torch_compile: {_first_line(error)}") from None
    if settings["dynamic"] is not False and _VARYING not in (named := torch.compiler.config.dynamic_sources):
        torch.compiler.config.dynamic_sources = f"{named},{_VARYING}"
    if torch.__version__ >= "2.13":  # Or else a function of rf Tensors in which a graph ends is compiled op by op.
        torch._dynamo.config.nested_graph_breaks = True
    torch._dynamo.config.recompile_limit = MOST_VERSIONS
    torch._dynamo.config.suppress_errors = not settings.get("fullgraph")
    logging.getLogger("torch._dynamo.convert_frame").addFilter(_in_short)
    return step


def _falling_back(backend: Callable[..., Any]) -> Callable[..., Any]:
    def compile_graph(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        began = time.monotonic()
        try:
            result = backend(graph, inputs)
        except torch._dynamo.exc.RestartAnalysis:  # no failure: the compiler asks to be called again
            raise
        except Exception as error:
            warn_once(f"torch_compile has failed on a part of the step, which runs as it is: {_first_line(error)}")
            return graph.forward
        log.info("Compiled %d operations in %.0f s", len(graph.graph.nodes), time.monotonic() - began)
        return result

    return compile_graph


def _in_short(record: logging.LogRecord) -> bool:
    """torch gives up on a function with pages of traceback."""
    if record.levelno != logging.WARNING:
        return True
    message = record.getMessage()
    cause = f"it needs over {MOST_VERSIONS} versions" if "recompile_limit" in message else "it is not supported"
    warn_once(f"torch_compile leaves a part of the step as it is, since {cause}. log_verbosity = 5 shows more.")
    log.debug("%s", message)
    return False


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
