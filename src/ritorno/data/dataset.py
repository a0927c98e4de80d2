"""A dataset is a source, and the order in which epochs go through it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from ritorno.data.order import Order, Plan, plan
from ritorno.data.source import Field, Source
from ritorno.system.errors import DataError, UserError

__all__ = ["Dataset", "Field", "naming_dataset"]


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    source: Source
    order: Order = field(default_factory=Order)
    sortable: bool = True
    """Whether `longest_first` takes effect."""

    @property
    def spec(self) -> Mapping[str, Field]:
        return self.source.spec

    def longest_first(self) -> "Dataset":
        """The order for a forward pass: little padding, and a lack of memory shows at once."""
        return replace(self, order=replace(self.order, seq_ordering="sorted_reverse")) if self.sortable else self

    def require_data(self) -> None:
        if not len(self.source):
            raise DataError(f"Dataset {self.name!r} is empty: its files hold no sequences.")

    def plan(self, epoch: int) -> Plan:
        self.require_data()
        with naming_dataset(self.name):
            return plan(len(self.source), self.source.sort_keys, self.order, epoch)


@contextmanager
def naming_dataset(name: str) -> Iterator[None]:
    """Start the message of a user's error with the dataset's name, unless one of its parts has done so."""
    try:
        yield
    except UserError as error:
        if not str(error).startswith("Dataset "):
            error.args = (f"Dataset {name!r}: {error}",)
        raise
