"""Running Great Expectations on one batch, in this process or in a child process.

The library takes longer to import than a batch takes to ingest. A command therefore starts a child process
that imports it on another core, and only those parts of it that caselock uses.
"""

import gc
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from caselock.runtime.deferred_imports import defer_imports, stub_imports

if TYPE_CHECKING:
    import pyarrow as pa

# tests/intake/test_validation.py compares the results without these modules with those of the whole library.
_UNUSED_MODULES = r"""(?x) altair | jinja2 | jsonschema | mistune | requests | scipy | great_expectations\.(
    checkpoint(\..+)? | render\.view(\..+)?
    | expectations\.core\.expect_(?!column_values_to_(not_be_null|be_between|be_in_set)$)\w+
    | metrics\.(batch|column|column_pair|multi_column|query)(\..+)?
    | datasource\.fluent\.(fabric|(?!pandas_datasource$)\w+_datasource)
)"""
_OPTIONAL_DEPENDENCIES = ("shapely", "sqlalchemy")

# Great Expectations keeps a process-wide current context, so threads could validate each other's batches.
_gx_lock = threading.RLock()
_child: subprocess.Popen[bytes] | None = None


class ExpectationSpec(NamedTuple):
    """The `class_name` of an expectation, and the keyword `arguments` of that class."""

    class_name: str
    arguments: dict[str, Any]


class ExpectationResult(NamedTuple):
    """The verdict of one expectation, and its `result` in Great Expectations' COMPLETE format."""

    success: bool
    result: dict[str, Any]


def import_expectations() -> ModuleType:
    """Import Great Expectations' expectations, which takes seconds, with analytics disabled."""
    os.environ["GX_ANALYTICS_ENABLED"] = "false"
    import_module("caselock.runtime.progress")  # sets tqdm's lock, which even a disabled bar uses
    # Only its distribution tests use these, which are a quarter of the import's time.
    with _gx_lock, defer_imports("altair", "scipy.stats"):
        return import_module("great_expectations.expectations")


@contextmanager
def validate_in_child_process() -> Iterator[None]:
    """Start a child process, and make `run_expectations` use it until the block ends.

    This does nothing if a child is running, or if this process has imported Great Expectations.
    """
    global _child
    if _child or "great_expectations" in sys.modules:
        yield
        return
    child = _child = subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve_batches; serve_batches()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # a traceback could quote a cell
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
    )
    try:
        yield
    finally:
        _child = None
        with suppress(OSError), child:
            child.kill()


def run_expectations(batch: pa.Table, specs: Sequence[ExpectationSpec]) -> list[ExpectationResult]:
    """Validate `batch`, and return one result for each of `specs`, in the same order."""
    with _gx_lock:
        return _run_in_child(batch, specs) or _run_in_process(batch, specs)


def serve_batches() -> None:
    """Validate the batches on standard input until it closes. This is the child's entry point."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    gc.disable()  # the imports create no garbage
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads would spin on the parent's core
    with stub_imports(_UNUSED_MODULES, missing=_OPTIONAL_DEPENDENCIES):
        pandas = import_module("pandas")
        for name in [name for name in vars(pandas) if name.startswith("read_")]:
            delattr(pandas, name)  # Great Expectations would generate a class for each reader
        import_expectations()
        gc.freeze()
        gc.enable()
        while True:
            pickle.dump(_run_in_process(*pickle.load(sys.stdin.buffer)), replies)
            replies.flush()


def _run_in_child(batch: pa.Table, specs: Sequence[ExpectationSpec]) -> list[ExpectationResult] | None:
    """Return None if there is no child, or if it failed, so that the whole library decides instead."""
    if not (_child and _child.stdin and _child.stdout):
        return None
    try:
        pickle.dump((batch, specs), _child.stdin, pickle.HIGHEST_PROTOCOL)
        _child.stdin.flush()
        results: list[ExpectationResult] = pickle.load(_child.stdout)
    except OSError, EOFError, pickle.UnpicklingError:
        return None
    return results if all(result.result for result in results) else None


@contextmanager
def _skip_fingerprints() -> Iterator[None]:
    """Keep Great Expectations from hashing the batch twice for Data Docs, which is a third of its time."""
    engine = vars(import_module("great_expectations.execution_engine.pandas_execution_engine"))
    threshold, engine["HASH_THRESHOLD"] = engine.get("HASH_THRESHOLD"), 0
    try:
        yield
    finally:
        engine["HASH_THRESHOLD"] = threshold


def _run_in_process(batch: pa.Table, specs: Sequence[ExpectationSpec]) -> list[ExpectationResult]:
    gxe = import_expectations()
    import great_expectations as gx
    import pandas as pd
    import pyarrow as pa
    from great_expectations.data_context.types.base import (
        DataContextConfig,
        InMemoryStoreBackendDefaults,
        ProgressBarsConfig,
    )

    # No Data Docs: they show cell values and load scripts from the network.
    config = DataContextConfig(
        store_backend_defaults=InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
        progress_bars=ProgressBarsConfig(globally=False),
        analytics_enabled=False,
    )
    context = gx.get_context(mode="ephemeral", project_config=config)
    asset = context.data_sources.add_pandas("intake").add_dataframe_asset("batch")
    suite = gx.ExpectationSuite(
        "intake",
        expectations=[
            getattr(gxe, spec.class_name)(**spec.arguments, meta={"index": index})
            for index, spec in enumerate(specs)
        ],
    )
    # Text stays in Arrow's buffers, instead of becoming one Python object for each cell.
    text_types = dict.fromkeys((pa.string(), pa.large_string()), pd.StringDtype("pyarrow"))
    frame = batch.to_pandas(date_as_object=False, types_mapper=text_types.get)
    with _skip_fingerprints():
        gx_batch = asset.get_batch(asset.build_batch_request({"dataframe": frame}))
        results = gx_batch.validate(suite, result_format={"result_format": "COMPLETE"}).results
    results = sorted(results, key=lambda result: result["expectation_config"].meta["index"])
    return [ExpectationResult(bool(result.success), result.result) for result in results]
