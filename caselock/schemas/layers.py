"""The kinds of omics data. This module avoids pydantic, so that the command line can import it quickly."""

from typing import Literal, get_args

MatrixLayer = Literal["rna", "methylation", "protein", "phosphoprotein"]
"""The layers that a response model can read as a matrix."""
Layer = Literal[MatrixLayer, "copy_number", "mutation"]
MATRIX_LAYERS: tuple[MatrixLayer, ...] = get_args(MatrixLayer)
LAYERS: tuple[Layer, ...] = get_args(Layer)
CLINICAL = "clinical"
