"""Training MIL models as BRAVE does, on one split by patient or by cross-validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.nn.functional import cross_entropy

from caselock.errors import CaselockError
from caselock.schemas.mil import MIN_PATIENTS_PER_CLASS, HeldOut, MilSettings
from caselock.slides.inference.devices import choose_device
from caselock.slides.mil.model import Bag, MilModel, Weights, require_bag
from caselock.slides.mil.splits import Split, split_by_patient
from caselock.slides.mil.survival import build_survival_targets, compute_bin_edges, compute_survival_loss
from caselock.slides.mil.training_loop import fit_network
from caselock.stats.arrays import Floats, Ints, as_flags, as_patients, as_scores
from caselock.stats.evidence.c_index import c_index
from caselock.stats.sweep import compute_auc

_DEFAULT_SETTINGS = MilSettings()


@dataclass(frozen=True)
class TrainingResult:
    """A trained model, and its performance on the test partitions."""

    model: MilModel
    held_out: HeldOut
    scores: Floats
    """Each case's score from the network that had it in its test part; NaN if none did."""


def train_classifier(
    bags: Sequence[Bag],
    labels: ArrayLike,
    patients: ArrayLike | None = None,
    positive_class: object = 1,
    settings: MilSettings = _DEFAULT_SETTINGS,
    device: str = "auto",
    progress: bool = False,
) -> TrainingResult:
    """Train a classifier of two or more classes, whose score is the probability of `positive_class`.

    Args:
        bags: For each case, an array of shape [tiles, width].
        labels: Each case's class.
        patients: Each case's patient, who is kept in one partition. By default every case is its own.
        positive_class: One of the values in `labels`.
        settings: The optimiser, early stopping and number of folds.
        device: "auto", "cuda", "cuda:N", "mps" or "cpu".
        progress: Whether to show a progress bar on standard error.

    Raises:
        CaselockError: If a bag or the labels are invalid, or a class has fewer than five patients.
    """
    unique_labels, codes = np.unique(np.asarray(labels), return_inverse=True)
    if codes.shape != (len(bags),) or unique_labels.size < 2 or positive_class not in unique_labels.tolist():
        raise CaselockError("Training needs a label for each case, of the positive class and another.")
    classes, positive = tuple(map(str, unique_labels)), unique_labels.tolist().index(positive_class)
    groups = as_patients(patients, len(bags))
    for code, name in enumerate(classes):
        _require_patients(groups[codes == code], f"in the class {name}")
    _require_bags(bags)
    splits, torch_device = _make_splits(codes, groups, settings), choose_device(device)
    targets = torch.from_numpy(codes)
    networks = _fit_splits(
        lambda split: fit_network(
            bags, targets, cross_entropy, len(classes), split, settings, torch_device, progress
        ),
        splits,
        settings.seed,
    )

    scores, fold_aucs = np.full(len(bags), np.nan), []
    for network, split in zip(networks, splits, strict=True):
        fold_model = MilModel([network], classes, classes[positive])
        probabilities = np.array([[*fold_model.predict(bags[case]).classes.values()] for case in split.test])
        scores[split.test] = probabilities[:, positive]
        fold_aucs.append(
            [compute_auc(probabilities[:, code], codes[split.test] == code) for code in range(len(classes))]
        )
    mean_aucs = [_average_defined(class_aucs) for class_aucs in zip(*fold_aucs, strict=True)]
    held_out = HeldOut(
        cases=sum(split.test.size for split in splits),
        auc=mean_aucs[positive],
        macro_auc=_average_defined(mean_aucs) if len(classes) > 2 and None not in mean_aucs else None,
    )
    return TrainingResult(MilModel(networks, classes, classes[positive]), held_out, scores)


def train_survival(
    bags: Sequence[Bag],
    time: ArrayLike,
    event: ArrayLike,
    patients: ArrayLike | None = None,
    settings: MilSettings = _DEFAULT_SETTINGS,
    device: str = "auto",
    progress: bool = False,
) -> TrainingResult:
    """Train a discrete-time survival model, whose score is a risk from 0 to 1.

    Args:
        bags: For each case, an array of shape [tiles, width].
        time: Each case's follow-up time, in any one unit.
        event: Whether the event occurred at `time`. If not, the case is censored then.
        patients: Each case's patient, who is kept in one partition. By default every case is its own.
        settings: The optimiser, early stopping, and numbers of folds and time bins.
        device: "auto", "cuda", "cuda:N", "mps" or "cpu".
        progress: Whether to show a progress bar on standard error.

    Raises:
        CaselockError: If a bag or a time is invalid, or fewer than five patients have the event.
    """
    times = as_scores(time)
    if times.size != len(bags) or times.min() < 0:
        raise CaselockError("Training needs a follow-up time of zero or more for each case.")
    events, groups = as_flags(event, len(bags), "event"), as_patients(patients, len(bags))
    _require_patients(groups[events], "with the event")
    _require_bags(bags)
    splits, torch_device = _make_splits(events.astype(np.int64), groups, settings), choose_device(device)

    def fit_split(split: Split) -> Weights:
        edges = compute_bin_edges(times[split.train], events[split.train], settings.time_bins)
        targets = build_survival_targets(times, events, edges)
        return fit_network(
            bags, targets, compute_survival_loss, settings.time_bins, split, settings, torch_device, progress
        )

    networks, scores = _fit_splits(fit_split, splits, settings.seed), np.full(len(bags), np.nan)
    for network, split in zip(networks, splits, strict=True):
        fold_model = MilModel([network])
        scores[split.test] = [fold_model.predict(bags[case]).score for case in split.test]
    c_indices = [
        c_index(times[test], events[test], scores[test], resamples=0).estimate for _, _, test in splits
    ]
    held_out = HeldOut(cases=sum(split.test.size for split in splits), c_index=_average_defined(c_indices))
    return TrainingResult(MilModel(networks), held_out, scores)


def _require_bags(bags: Sequence[Bag]) -> None:
    width = bags[0].shape[-1]
    for bag in bags:
        require_bag(bag, width)


def _require_patients(patients: Ints, group_description: str) -> None:
    if (patient_count := np.unique(patients).size) < MIN_PATIENTS_PER_CLASS:
        raise CaselockError(
            f"Training needs {MIN_PATIENTS_PER_CLASS} patients {group_description}, "
            f"and there are {patient_count}.\nAdd cases, or check the label spellings."
        )


def _make_splits(strata: Ints, patients: Ints, settings: MilSettings) -> list[Split]:
    if (settings.folds or 0) > patients.max() + 1:
        raise CaselockError(
            f"folds is {settings.folds}, but there are only {patients.max() + 1} patients.\nUse fewer folds."
        )
    return split_by_patient(strata, patients, settings.folds or 5, settings.seed)[: settings.folds or 1]


def _fit_splits(fit: Callable[[Split], Weights], splits: Sequence[Split], seed: int) -> list[Weights]:
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return [fit(split) for split in splits]


def _average_defined(values: Sequence[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None
