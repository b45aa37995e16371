"""The patients that a model was trained on."""

from caselock.schemas.lock import TrainedModel
from caselock.storage.ledger import Ledger


def count_withdrawn_members(ledger: Ledger, model: TrainedModel) -> int:
    """Return how many of the training patients of `model` have since been withdrawn or erased."""
    count: int = ledger.value(
        """SELECT count(DISTINCT upper(patient_id)) FROM members JOIN cases ON cases.key = case_key
           WHERE members.event IN (SELECT event FROM models WHERE digest = $digest)
             AND upper(patient_id) IN (SELECT upper(patient_id) FROM withdrawals)""",
        digest=model.digest,
    )
    return count
