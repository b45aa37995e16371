"""What `import caselock` gives, and that it covers the command line."""

import inspect
import subprocess
import sys
from importlib.metadata import version

import pytest

import caselock
from caselock.cli import caselock as command_line

ANALYSIS_COMMANDS = command_line.commands["analyze"].commands
TABLE_FUNCTIONS = {
    **{f"analyze {kind}": f"analyze_{kind.replace('-', '_')}" for kind in ANALYSIS_COMMANDS},
    "omics evaluate": "evaluate_response",
    "omics discover": "discover_features",
    "therapy evaluate": "evaluate_therapy",
    "therapy compare": "compare_therapy",
}
STUDY_METHODS = {
    **{
        f"{group} {name}": f"{group}_{name.replace('-', '_')}"
        for group in ("ingest", "report", "export")
        for name in command_line.commands[group].commands
    },
    **{
        name: name.replace("-", "_")
        for name in (
            "train",
            "lock",
            "score",
            "run",
            "resume",
            "release",
            "retire",
            "suspend",
            "admit",
            "withdraw",
            "dismiss",
            "verify",
            "recover",
            "confirm-clock",
            "backup",
        )
    },
    "status": "get_status",
    "history": "get_history",
    "mode": "set_mode",
}


def list_keywords(command_name):
    """Return the keyword for each parameter of a command, other than its file and the global flags."""
    command = command_line
    for word in command_name.split():
        command = command.commands[word]
    names = {parameter.name for parameter in command.params if parameter.expose_value} - {"file"}
    return {"columns" if name == "column" else name for name in names}


def test_import_loads_only_the_standard_library():
    code = (
        "import sys; before = set(sys.modules); import caselock; dir(caselock); print(*set(sys.modules) - "
        "before)"
    )
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert [name for name in modules if name.partition(".")[0] not in sys.stdlib_module_names] == ["caselock"]


def test_every_name_resolves():
    assert [getattr(caselock, name).__name__ for name in caselock.__all__] == caselock.__all__
    assert set(caselock.__all__) <= set(dir(caselock))
    assert caselock.__version__ == version("caselock")
    with pytest.raises(AttributeError, match="analyse_survival"):
        _ = caselock.analyse_survival


@pytest.mark.parametrize(("command_name", "function_name"), TABLE_FUNCTIONS.items())
def test_every_analysis_has_a_function_that_documents_every_flag(command_name, function_name):
    function = getattr(caselock, function_name)
    parameters = set(inspect.signature(function).parameters) - {"data", "progress"}
    # The omics commands refuse --column, and --endpoint is for `Study.discover_features`.
    unused = {"columns", "endpoint"} if command_name.startswith("omics") else set()
    assert parameters == list_keywords(command_name) - unused
    assert [name for name in parameters if f"\n    {name}: " not in function.__doc__] == []


@pytest.mark.parametrize(("command_name", "method_name"), STUDY_METHODS.items())
def test_every_workspace_command_has_a_method_with_its_flags(command_name, method_name):
    method = getattr(caselock.Study, method_name)
    parameters = set(inspect.signature(method).parameters) - {"self", "data", "path", "check"}
    assert parameters == list_keywords(command_name)
    assert [
        name
        for name in parameters
        if f"    {name}: " not in method.__doc__ and f"`{name}`" not in method.__doc__
    ] == []
