"""The fork server of the `ranks` fixture imports this module, so that no rank repeats that work."""

import gc
import importlib

import ritorno.compat

_MODULES = (
    *("ritorno.cli.run_job", "ritorno.compat.formats", "ritorno.train.strategies.fsdp", "tests.support.ranks"),
    *("returnn.forward_iface", "returnn.frontend", "returnn.tensor"),
    *("numpy.ma", "torch._dynamo", "torch.distributed.checkpoint"),
)

ritorno.compat.activate()
for name in _MODULES:
    importlib.import_module(name)
gc.freeze()  # A collection in a rank would walk all these objects, and so copy their memory pages.
