"""Response to neoadjuvant therapy from clinical and omics layers, after the MOPCR study."""

from caselock.schemas.response import ResponsePlan
from caselock.tabular.omics.column_names import infer_layer
from caselock.tabular.response.cohort import Cohort
from caselock.tabular.response.external import map_by_quantile, validate_externally
from caselock.tabular.response.model import ResponseModel
from caselock.tabular.response.training import train_response

__all__ = [
    "Cohort",
    "ResponseModel",
    "ResponsePlan",
    "infer_layer",
    "map_by_quantile",
    "train_response",
    "validate_externally",
]
