import sys
from dataclasses import asdict
from fractions import Fraction
from functools import wraps

import numpy as np
import pytest

from caselock.errors import CaselockError, IntegrityError
from caselock.tabular import tabpfn
from tests.tiny_tabpfn import write_checkpoint

_rng = np.random.default_rng(0)
X, NEW = _rng.normal(size=(40, 5)), _rng.normal(size=(4, 5))
X[:, 4], X[0, 0], NEW[1, 2] = 1, np.nan, np.nan
OUTCOMES = {"regressor": X[:, 1] + 2, "classifier": X[:, 1] > 0}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    directory = tmp_path_factory.mktemp("weights")
    return {task: tabpfn.find_weights(task, write_checkpoint(directory, task)) for task in OUTCOMES}


@pytest.mark.parametrize("task", OUTCOMES)
def test_contract_predictions_match_the_public_estimator_and_ignore_other_rows(weights, task):
    import torch

    model = tabpfn.fit(X, OUTCOMES[task], weights[task], "cpu", members=2)
    actual = model.predict(NEW)
    assert np.ptp(actual) > 1e-4
    assert model.predict(NEW[::-1]).tolist() == actual[::-1].tolist()
    assert model.predict(NEW, batch_size=None) == pytest.approx(actual, abs=1e-5)
    assert model.predict(NEW[:0]).size == 0

    options = {"model_path": weights[task].path, "n_estimators": 2, "inference_precision": torch.float32}
    reference = getattr(tabpfn.import_tabpfn(), f"TabPFN{task.title()}")(device="cpu", **options).fit(
        X, OUTCOMES[task]
    )
    expected = reference.predict(NEW) if task == "regressor" else reference.predict_proba(NEW)[:, 1]
    assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("task", OUTCOMES)
def test_a_cached_fit_is_identical_and_a_corrupt_file_is_rebuilt(weights, task, tmp_path, monkeypatch):
    def fit_and_predict(outcome=OUTCOMES[task], cache=tmp_path):
        return tabpfn.fit(X, outcome, weights[task], "cpu", members=2, cache=cache).predict(NEW).tolist()

    expected = fit_and_predict(cache=None)
    assert fit_and_predict() == expected
    first, second = tmp_path.glob("tabpfn/*")
    content = first.read_bytes()
    first.write_bytes(content[:2_000] + bytes([content[2_000] ^ 64]) + content[2_001:])
    second.write_bytes(b"")
    assert fit_and_predict() == expected
    assert first.read_bytes()[2_000] == content[2_000]
    assert fit_and_predict(OUTCOMES[task][::-1]) == fit_and_predict(OUTCOMES[task][::-1], None) != expected

    monkeypatch.setattr("caselock.tabular.tabpfn_cache._write_cache", None)
    assert fit_and_predict() == expected


@pytest.mark.parametrize("task", OUTCOMES)
def test_contract_the_disk_cache_stores_every_field_of_tabpfns_cache(weights, task, tmp_path, monkeypatch):
    """The cache replaces the network's `forward`, so a new field or argument in tabpfn must fail here."""
    import torch

    from caselock.tabular import tabpfn_cache

    network = tabpfn._load_network(weights[task], "cpu").model
    forward, calls = network.forward, []

    @wraps(forward)
    def record_call(x, y, **options):
        calls.append((options, forward(x, y, **options)))
        return calls[-1][1]

    monkeypatch.setattr(network, "forward", record_call)
    tabpfn.fit(X, OUTCOMES[task], weights[task], "cpu", members=1, cache=tmp_path)
    assert network.forward is record_call
    [(options, (_, expected))] = calls
    # The cache key ignores the options, so none of them may change the attention keys and values.
    assert set(options) <= {
        "only_return_standard_out",
        "categorical_inds",
        "performance_options",
        "task_type",
        "return_kv_cache",
    }
    [path] = tmp_path.glob("tabpfn/*")
    restored, original = asdict(tabpfn_cache._read_cache(path)), asdict(expected)
    torch.testing.assert_close(restored, original, rtol=0, atol=0, equal_nan=True)


def test_changed_or_missing_weights_are_refused(weights, tmp_path):
    regressor = weights["regressor"]
    assert tabpfn.find_weights("regressor", regressor.path, regressor.sha256) == regressor
    with pytest.raises(IntegrityError, match="not those that the model was trained with"):
        tabpfn.find_weights("regressor", weights["classifier"].path, regressor.sha256)
    with pytest.raises(CaselockError, match=r"do not exist.\nCopy tabpfn-v2-regressor.ckpt"):
        tabpfn.find_weights("regressor", tmp_path / "absent.ckpt")


def test_an_unreachable_hub_says_how_to_supply_the_weights(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(CaselockError, match=r"could not be downloaded.*\n.*TabPFN-v2-clf"):
        tabpfn.find_weights("classifier")


def test_other_files_and_pickled_objects_are_refused(weights, tmp_path, monkeypatch):
    import torch

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    checkpoint = torch.load(weights["regressor"].path, weights_only=True)
    torch.save(checkpoint | {"object": Fraction(1, 2)}, tmp_path / "pickled.ckpt")
    (tmp_path / "page.ckpt").write_text("<html>")
    for path in (tmp_path / "pickled.ckpt", tmp_path / "page.ckpt", weights["classifier"].path):
        with pytest.raises(CaselockError, match="does not hold the weights of a TabPFN v2 regressor"):
            tabpfn.fit(X, OUTCOMES["regressor"], tabpfn.find_weights("regressor", path))


def test_limits_and_absent_devices_are_named(weights):
    with pytest.raises(CaselockError, match='no device "cuda:99"'):
        tabpfn.fit(X, OUTCOMES["regressor"], weights["regressor"], "cuda:99")
    with pytest.raises(CaselockError, match="1,000 without a GPU"):
        tabpfn.fit(np.zeros((1_001, 2)), np.zeros(1_001), weights["regressor"], "cpu")
    with pytest.raises(CaselockError, match="two classes"):
        tabpfn.fit(X, np.zeros(40), weights["classifier"], "cpu")


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr("caselock.runtime.extras.find_spec", lambda module: None)
    with pytest.raises(CaselockError, match=r'pip install "\.\[tabpfn\]"'):
        tabpfn.find_weights("regressor")


def test_contract_a_dotenv_file_in_the_working_directory_is_not_read(tmp_path, monkeypatch):
    (tmp_path / ".env").write_text("TABPFN_MODEL_VERSION=nonsense\n")
    settings = type(tabpfn.import_tabpfn().settings.settings)
    (tmp_path / "tabpfn.py").write_text("import sys; sys.modules['tabpfn.settings'].Settings()")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="model_version"):
        settings()
    # Importing the real package afresh takes ten seconds, so a module that reads its settings stands in.
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tabpfn")
    assert tabpfn.import_tabpfn.__wrapped__().__file__ == str(tmp_path / "tabpfn.py")
