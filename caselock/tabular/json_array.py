"""A pydantic type for the NumPy arrays in a model's JSON file."""

from typing import Annotated

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from caselock.stats.arrays import Floats

JsonArray = Annotated[
    Floats,
    PlainValidator(lambda values: np.asarray(values, dtype=np.float64)),
    PlainSerializer(lambda values: values.tolist()),
]
"""NaN is written as null."""
