"""A stand-in for a part of a join: RETURNN's AnythingDataset."""

from collections.abc import Mapping

import numpy as np

from ritorno.data.dataset import ENDLESS, SourceDataset
from ritorno.data.order import Order
from ritorno.data.source import Field
from ritorno.data.sources.generated import GeneratedSource
from ritorno.data.tags import Tags


class Anything(SourceDataset):
    """It has every tag, and one frame of zeros for each."""

    def __init__(self, name: str, spec: Mapping[str, Field]) -> None:
        zeros = {key: np.zeros([size or 1 for size in field.shape], field.blank().dtype) for key, field in spec.items()}
        source = GeneratedSource(lambda *_: zeros, ENDLESS, {})
        source.spec = spec
        super().__init__(name, source, Order())

    def find(self, epoch: int, wanted: Tags) -> None:
        return None
