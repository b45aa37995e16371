"""Programs and workspaces that follow the documentation of a release keep working.

The snapshots in `released/` were recorded from release 0.1.0. Add to them; never edit one to pass a test.
"""

import hashlib
import pkgutil
import typing
from annotationlib import Format
from importlib.metadata import version
from types import SimpleNamespace

import pytest

from caselock.cli import caselock
from tests.compatibility import interface
from tests.compatibility.interface import find_removed, read_snapshot
from tests.compatibility.scenario import run_scenario

ACCEPTED_CHANGES = {
    # None keeps training and calibration cohorts out of pooled results, as the commands always did.
    "caselock.stats:compare_models: internal=() has changed",
    "caselock.stats:validate: internal=() has changed",
    # None is 5,000 resamples up to 20,000 patients, and above that the jackknife, which is much faster.
    "caselock.stats:survival_analysis: resamples=5000 has changed",
    "caselock.stats:c_index: resamples=5000 is no longer parameter 5",
}


def find_signature_changes(released, current):
    """Return how the parameter list `current` breaks calls that were valid for `released`."""

    def split_keywords(parameters):
        index = next((index for index, text in enumerate(parameters) if text[0] == "*"), len(parameters))
        return parameters[:index], [text for text in parameters[index:] if text != "*"]

    def matches(old, new):
        return new == old or ("=" not in old and new.startswith(f"{old}="))

    (old_positional, old_keywords), (new_positional, _) = split_keywords(released), split_keywords(current)
    changes = [
        f"{old} is no longer parameter {index + 1}"
        for index, old in enumerate(old_positional)
        if index >= len(new_positional) or not matches(old, new_positional[index])
    ]
    changes += [f"{old} has changed" for old in old_keywords if not any(matches(old, new) for new in current)]
    changes += [f"{new} is required" for new in current if new.isidentifier() and new not in released]
    return changes


@pytest.mark.parametrize(
    ("current", "is_compatible"),
    [
        ("a b=1 * c=2", True),
        ("a=0 b=1 d=0 * e=0 c=2", True),
        ("a b=1 c=2", True),
        ("x b=1 * c=2", False),
        ("a d=0 b=1 * c=2", False),
        ("a * b=1 c=2", False),
        ("a b=3 * c=2", False),
        ("a b=1", False),
        ("a b=1 * d c=2", False),
    ],
)
def test_signature_comparison_accepts_only_additions_with_defaults(current, is_compatible):
    assert (not find_signature_changes(["a", "b=1", "*", "c=2"], current.split())) == is_compatible


def test_documented_signatures_are_compatible():
    changes = [
        f"{name}: {change}"
        for name, released in read_snapshot("signatures").items()
        for change in find_signature_changes(
            released, interface.describe_parameters(pkgutil.resolve_name(name))
        )
    ]
    assert [change for change in changes if change not in ACCEPTED_CHANGES] == []


def test_documented_names_are_importable():
    released = read_snapshot("imports")
    current = {
        module: [name for name in names if hasattr(pkgutil.resolve_name(module), name)]
        for module, names in released.items()
    }
    assert find_removed(released, current) == []


def get_result_type(annotation):
    """Return the class inside `annotation`: the `X` of `X | None`, `list[X]` or `dict[str, X]`."""
    arguments = [item for item in typing.get_args(annotation) if item not in (type(None), Ellipsis)]
    if not arguments:
        return annotation
    return get_result_type(arguments[0 if typing.get_origin(annotation) is typing.Annotated else -1])


def get_member_type(owner, name):
    """Return the annotated type of the field, property or method `name` of `owner`, or None."""
    member = getattr(owner, name, None)
    function = getattr(member, "fget", None) or getattr(member, "func", member)
    if callable(function):
        result_type = typing.get_type_hints(function, format=Format.FORWARDREF)["return"]
        return owner if result_type is typing.Self else result_type
    return typing.get_type_hints(owner, format=Format.FORWARDREF).get(name)


def has_attribute_path(annotation, path):
    """Return whether the dotted `path`, in which a number indexes a tuple, exists on `annotation`."""
    for name in path.split("."):
        if name.isdigit():
            annotation = typing.get_args(annotation)[int(name)]
        elif (annotation := get_member_type(get_result_type(annotation), name)) is None:
            return False
    return True


def test_documented_result_attributes_exist():
    released, current = read_snapshot("result_attributes"), {}
    for name, paths in released.items():
        annotation = typing.get_type_hints(pkgutil.resolve_name(name), format=Format.FORWARDREF)["return"]
        current[name] = [path for path in paths if has_attribute_path(annotation, path)]
    assert find_removed(released, current) == []


def test_commands_and_flags_exist():
    assert find_removed(read_snapshot("commands"), interface.describe_commands(caselock)) == []


def test_settings_exist():
    assert find_removed(read_snapshot("settings"), interface.describe_settings()) == []


def test_serialized_models_keep_their_fields():
    """Class names are not serialized, so a model whose class was renamed is matched by its fields."""
    models = [(path.rpartition(".")[2], set(fields)) for path, fields in interface.describe_models().items()]
    removed = {}
    for path, fields in read_snapshot("model_fields").items():
        same_name = [current for name, current in models if name == path.rpartition(".")[2]]
        missing = min((set(fields) - current for _, current in models), key=len)
        if len(same_name) == 1 and len(same_name[0] & set(fields)) * 2 >= len(fields):
            missing = set(fields) - same_name[0]
        if missing:
            removed[path] = missing
    assert removed == {}


def test_flows_keep_their_names_and_parameters():
    released, current = read_snapshot("flows"), interface.describe_flows()
    assert released.keys() <= current.keys()
    changes = {name: find_signature_changes(released[name], current[name]) for name in released}
    assert changes == {name: [] for name in released}


def test_stored_study_keeps_its_keys_columns_actions_and_digests(tmp_path):
    snapshots = run_scenario(tmp_path)
    removed = {name: find_removed(read_snapshot(name), current) for name, current in snapshots.items()}
    assert removed == {name: [] for name in snapshots}


def test_tabpfn_cache_key_is_unchanged(tmp_path):
    """The key includes library versions, so the test restates its formula instead of a value."""
    import torch

    from caselock.tabular.tabpfn_cache import cache_training_passes

    features, labels = torch.arange(6.0).reshape(3, 1, 2), torch.ones(3)
    entry = SimpleNamespace(key=features, value=features)
    cache = SimpleNamespace(kv={0: entry}, test_y_embedding=labels, train_shape=(1, 3), feature_cache={})
    network = SimpleNamespace(forward=lambda *arguments, **options: (None, cache))
    with cache_training_passes(network, "weights-digest", tmp_path):
        network.forward(features, labels, return_kv_cache=True)
    header = f"weights-digest {version('tabpfn')} {torch.__version__} cpu torch.Size([3, 1, 2])"
    expected = hashlib.sha256(header.encode() + features.numpy().tobytes() + labels.numpy().tobytes())
    assert [path.name for path in tmp_path.glob("*.npz")] == [f"{expected.hexdigest()}.npz"]
