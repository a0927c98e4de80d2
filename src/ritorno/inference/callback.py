"""The base class of `forward_callback`."""

from typing import Any

from ritorno.dims import TensorDict


class ForwardCallbackIface:
    """Receives the outputs of forwarding, one sequence at a time. Override what you need."""

    def init(self, *, model: Any) -> None:
        """Called once, before the first sequence."""

    def process_seq(self, *, seq_tag: str, outputs: TensorDict) -> None:
        """`outputs` holds NumPy arrays, without the batch dim and without padding. They may be kept."""

    def finish(self) -> None:
        """Called once, after the last sequence."""
