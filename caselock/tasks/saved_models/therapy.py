"""A therapy recommender as a saved model."""

from pathlib import Path
from typing import Self, override

from caselock.schemas.columns import Column
from caselock.scorers.protocol import Context
from caselock.scorers.therapy import TherapyModelFile, TherapyScorer
from caselock.tasks.saved_models.adapter import ModelAdapter, choose_weights_path


class TherapyAdapter(ModelAdapter[TherapyScorer]):
    """Every learner's file holds the training rows, from which support and the refits are computed."""

    @override
    def list_inputs(self, context: Context) -> list[Column]:
        return TherapyModelFile.model_validate_json(self.model_file).inputs.columns

    @override
    def count_training_rows(self) -> int:
        return len(TherapyModelFile.model_validate_json(self.model_file).received)

    @override
    def replace_weights(self, weights: Path | None) -> Self:
        name = choose_weights_path(weights, self.scorer.weights)
        return type(self)(self.scorer.model_copy(update={"weights": name}), self.model_file)
