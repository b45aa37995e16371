import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from threadpoolctl import threadpool_info, threadpool_limits

from caselock.errors import CaselockError
from caselock.schemas.mil import MilSettings
from caselock.slides.mil.model import MilModel
from caselock.slides.mil.network import AttentionMil
from caselock.slides.mil.splits import split_by_patient
from caselock.slides.mil.survival import build_survival_targets, compute_survival_loss
from caselock.slides.training import train_classifier

FAST_SETTINGS = MilSettings(max_epochs=8, learning_rate=1e-3)


def create_network(width, outputs):
    torch.manual_seed(outputs)
    network = AttentionMil(width, outputs, dropout=0.25).eval()
    network.centre.normal_(), network.spread.uniform_(0.2, 2)
    network.attend[2].weight.data *= 20  # so that attention is far from uniform
    return network


@pytest.mark.parametrize(("precision", "tolerance"), [("float64", 1e-12), ("float32", 1e-5)])
def test_the_network_is_the_published_formula(precision, tolerance):
    network = create_network(6, 3)
    weights = network.export_weights()
    model = MilModel([weights], ("a", "b", "c"), "b", precision=precision)

    def apply_linear(name, values):
        return values @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    bag = np.random.default_rng(0).normal(0, 4, (5000, 6)).astype(np.float32)
    inputs = ((bag.astype(float) - weights["centre"]) / weights["spread"]).clip(-10, 10)
    hidden = apply_linear("project.0", inputs).clip(0)
    attention = softmax(apply_linear("attend.2", np.tanh(apply_linear("attend.0", hidden)))[:, 0])
    expected = softmax(apply_linear("head.1", attention @ hidden))[1]
    for variant in (model, MilModel.from_bytes(model.to_bytes())):
        prediction = variant.predict(bag)
        assert prediction.score == pytest.approx(expected, abs=tolerance)
        assert prediction.log_attention == pytest.approx(np.log(attention), abs=100 * tolerance)
    assert network(torch.tensor(bag))[0].softmax(0)[1].item() == pytest.approx(expected, abs=1e-5)
    for bad in (bag[:0], bag[:, :5], bag * np.inf):
        with pytest.raises(CaselockError, match="finite features"):
            model.predict(bad)


def test_a_stored_ensemble_without_a_precision_gives_torchs_float64_risk():
    networks = torch.nn.ModuleList([create_network(6, 4), create_network(6, 4)])
    networks[1].head[1].bias.data += 1
    metadata = json.dumps({"classes": [], "positive_class": None, "notes": {}})
    model = MilModel.from_bytes(safetensors.torch.save(networks.state_dict(), {"caselock": metadata}))
    bag = np.random.default_rng(0).normal(size=(40, 6)).astype(np.float32)
    hazards = torch.stack([network(torch.tensor(bag))[0] for network in networks.double()]).sigmoid()
    assert model.predict(bag).score == pytest.approx(1 - (1 - hazards).cumprod(1).mean().item(), abs=1e-14)


def test_a_score_depends_neither_on_concurrent_cases_nor_on_threads_or_memory_layout(monkeypatch):
    model = MilModel([create_network(96, 2).export_weights()], ("a", "b"), "b")
    rng = np.random.default_rng(0)
    bags = [rng.normal(size=(count, 96)).astype(np.float32) for count in (1, 7, 500, 1025, 2500)]
    with threadpool_limits(1), monkeypatch.context() as patch:
        patch.setattr("caselock.runtime.threads.count_cores", lambda: 1)
        expected = [model.predict(bag).score for bag in bags]
    with threadpool_limits(4), ThreadPoolExecutor(3) as pool:
        predictions = list(pool.map(model.predict, map(np.asfortranarray, bags)))
        assert {library["num_threads"] for library in threadpool_info()} == {4}
    assert [prediction.score for prediction in predictions] == expected


def test_the_survival_loss_is_the_discrete_likelihood():
    logits = np.array([-1.0, 0.3, 0.8])
    hazard = expit(logits)
    time, event = np.array([1, 3, 8, 0.5, 3.5, 20]), np.array([1, 1, 1, 0, 0, 0], bool)
    one, two, three = np.cumprod(1 - hazard)
    expected = [hazard[0], one * hazard[1], two * hazard[2], 1, two, three]
    targets = build_survival_targets(time, event, np.array([2.0, 4.0]))
    losses = [
        compute_survival_loss(torch.tensor(logits).float(), case_targets).item() for case_targets in targets
    ]
    assert np.exp(-np.array(losses)) == pytest.approx(expected, abs=1e-6)


@given(st.lists(st.tuples(st.integers(0, 25), st.integers(0, 2)), min_size=1), st.integers(3, 6))
def test_no_patient_is_in_two_partitions_and_all_are_tested_once(cases, folds):
    patients, classes = (np.unique(column, return_inverse=True)[1] for column in zip(*cases, strict=True))
    splits = split_by_patient(classes, patients, folds, 0)
    for split in splits:
        assert sorted(np.concatenate(split)) == list(range(len(cases)))
        assert sum(len(set(patients[part])) for part in split) == patients.max() + 1
    assert sorted(np.concatenate([split.test for split in splits])) == list(range(len(cases)))


def test_the_default_split_is_seven_one_two_within_each_class():
    classes = (np.arange(400) < 100).astype(int)
    split = split_by_patient(classes, np.arange(400), 5, 0)[0]
    assert [np.bincount(classes[part]).tolist() for part in split] == [[210, 70], [30, 10], [60, 20]]


def test_attention_finds_the_few_tiles_that_carry_the_label():
    rng, labels = np.random.default_rng(0), np.arange(60) % 2
    bags = rng.normal(size=(60, 40, 8)).astype(np.float32)
    bags[labels == 1, :2, 0] += 6
    bags = list(bags * np.geomspace(1e-4, 1e4, 8, dtype=np.float32))
    fitted = train_classifier(bags, labels, settings=FAST_SETTINGS.model_copy(update={"folds": 3}))
    assert fitted.held_out.auc > 0.95
    assert np.isfinite(fitted.scores).all()
    assert np.mean([fitted.model.predict(bag).log_attention.argmax() < 2 for bag in bags[1::2]]) > 0.9


def test_a_label_that_only_the_patient_predicts_is_not_learnt():
    rng, patients = np.random.default_rng(0), np.arange(180) // 3
    bags = list(
        (rng.normal(size=(60, 1, 32))[patients] + rng.normal(0, 0.1, (180, 4, 32))).astype(np.float32)
    )
    settings = MilSettings(folds=3, max_epochs=2, learning_rate=2e-3)
    assert train_classifier(bags, patients % 2, patients, settings=settings).held_out.auc < 0.7
    assert train_classifier(bags, patients % 2, settings=settings).held_out.auc > 0.8
