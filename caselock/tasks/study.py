"""A workspace together with its checked settings."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Self

from caselock.errors import CaselockError, FileError
from caselock.intake.headers import normalize_header
from caselock.intake.text import decode_text
from caselock.policies import build_policy
from caselock.policies.base import EndpointPolicy
from caselock.policies.rates import STRATUM_COLUMNS
from caselock.schemas.biomarkers import BIOMARKERS, BiomarkerSettings
from caselock.schemas.columns import Column, Labels
from caselock.schemas.frozen import suggest_close_match
from caselock.schemas.lock import Lock, StoredLock
from caselock.schemas.settings import EndpointSettings, Settings
from caselock.schemas.therapy import TherapySettings
from caselock.scorers import make_scorer
from caselock.scorers.protocol import Context, DistributedMap, Scorer
from caselock.storage.controls import record_settings
from caselock.storage.files import write_private
from caselock.storage.workspace import Workspace

CASE_FIELDS = ("case_id", "patient_id", "accessioned_at")
SOURCE_COLUMNS = tuple(Column(name=name, kind="text", optional=True) for name in STRATUM_COLUMNS)
SPECIMEN_COLUMN = Column(name="specimen", kind="text", optional=True)
# A study's own columns share frames with these.
_RESERVED = {
    *CASE_FIELDS,
    *("key", "event", "held", "cohort", "replaces", "match_id", "file_row", "case_key", "received_at"),
    *("outcome_key", "outcome_event", "endpoint", "label", "label_class", "time", "received", "rcb"),
    *("decision_id", "decided_score", "decided_at", "zone", "second_review", "reason", "details", "failure"),
    *("risk_group", "prioritized", "recommended", "audited", "audit_probability", "development_patient"),
    *("study_suspended", "second_review_audited", "second_review_audit_probability"),
    *("to_decide", "before_outcome", "counted_as", "external", "weight", "quarantined", "patient"),
    *("blank_columns", "unconfirmed_columns"),
}


@dataclass(frozen=True)
class Study:
    """A workspace together with its validated settings."""

    workspace: Workspace
    settings: Settings
    scorers: dict[str, Scorer]
    policies: dict[str, EndpointPolicy]
    cluster: DistributedMap | None = None
    progress: bool = False
    """Whether long steps show a bar on standard error."""
    locked_views: tuple[Study, ...] = ()
    """The study under the settings of each lock that was given to `with_locks`."""

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        """Open the workspace in the directory `folder`.

        Raises:
            CaselockError: It has no caselock.toml, or the settings are invalid.
        """
        workspace = Workspace(Path(folder).resolve())
        if not workspace.settings_file.is_file():
            raise CaselockError(
                f"{folder} is not a workspace: it has no caselock.toml.\n"
                "Name one with `caselock -w DIR ...`, or make one with `caselock init DIR`."
            )
        try:
            written = tomllib.loads(decode_text(workspace.settings_file.read_bytes()))
        except (ValueError, RecursionError, FileError) as error:
            raise CaselockError(f"caselock.toml: {error}") from None
        return cls.from_settings(workspace, Settings.from_user(written, "caselock.toml"))

    @classmethod
    def from_settings(cls, workspace: Workspace, settings: Settings) -> Self:
        """Return the study that `workspace` is under `settings`, which may be those of an earlier time."""
        scorers = {name: make_scorer(endpoint.scorer, name) for name, endpoint in settings.endpoints.items()}
        policies = {}
        for name, endpoint in settings.endpoints.items():
            try:
                policies[name] = build_policy(endpoint)
            except CaselockError as error:
                raise CaselockError(f"caselock.toml: endpoints.{name}: {error}") from None
        study = cls(workspace, settings, scorers, policies)
        study._check_columns()
        return study

    @classmethod
    def create(cls, directory: str | Path, settings_text: str | None = None) -> Self:
        """Create a workspace in `directory`, with `settings_text` as its caselock.toml (by default the
        template).

        Raises:
            CaselockError: `directory` is a workspace already, or the settings are invalid.
        """
        workspace = Workspace(Path(directory))
        if workspace.settings_file.exists():
            raise CaselockError(f"{directory} is already a workspace.\nChoose another directory.")
        workspace.create_directories()
        with workspace.ledger() as ledger:
            write_private(workspace.settings_file, (settings_text or read_template("imported")).encode())
            study = cls.open(directory)
            record_settings(ledger, study.settings)
        for layer in study.matrix_layers:
            (workspace.inbox / layer).mkdir(mode=0o700, exist_ok=True)
        endpoints = map(study.get_endpoint, study.scorers)
        if any(endpoint.scorer["kind"] == "slides" or endpoint.biomarkers for endpoint in endpoints):
            study.context.files.mkdir(mode=0o700, parents=True, exist_ok=True)
        return study

    def under_lock(self, lock: Lock) -> Study:
        """Return the study with only the endpoint of `lock`, and with the lock's own settings and headers.

        While a newer lock is in shadow, caselock.toml no longer describes the released one.
        """
        name, intake = lock.endpoint, self.settings.intake
        renamed = {column: header for column, header in lock.headers.items() if column != header}
        headers = {column: h for column, h in intake.cases.items() if column not in lock.headers} | renamed
        update = {"endpoints": {name: lock.settings}, "intake": intake.model_copy(update={"cases": headers})}
        return replace(
            self,
            settings=self.settings.model_copy(update=update | {"biomarkers": None}),
            scorers={name: make_scorer(lock.settings.scorer, name)},
            policies={name: build_policy(lock.settings)},
            locked_views=(),
        )

    def with_locks(self, locks: Iterable[StoredLock]) -> Study:
        """Return the study whose `stored_columns` and `column_headers` also have the inputs of `locks`."""
        views = (self.under_lock(s.lock) for s in locks if s.lock.endpoint in self.settings.endpoints)
        return replace(self, locked_views=tuple(views))

    @property
    def column_headers(self) -> dict[str, str]:
        """The case file's header for each column whose name differs from it."""
        declared = {column.name for name in self.scorers for column in self.list_inputs(name)}
        locked = (item for view in self.locked_views for item in view.settings.intake.cases.items())
        return {name: header for name, header in locked if name not in declared} | self.settings.intake.cases

    def get_endpoint(self, name: str) -> EndpointSettings:
        """Return the settings of the endpoint `name`, with its scorer's defaults. Raise `CaselockError` if
        unknown.
        """
        if name not in self.settings.endpoints:
            raise CaselockError(
                f'There is no endpoint "{name}". caselock.toml has: {", ".join(self.settings.endpoints)}.'
            )
        scorer = self.scorers[name].model_dump(mode="json")
        return self.settings.endpoints[name].model_copy(
            update={"scorer": scorer, "biomarkers": self.get_biomarker_settings(name)}
        )

    def get_labels(self, lock: Lock) -> Labels:
        """Return the present labels of `lock`'s endpoint, or the lock's own if the endpoint was removed."""
        return self.settings.endpoints.get(lock.endpoint, lock.settings).labels

    def get_biomarker_settings(self, endpoint: str) -> BiomarkerSettings | None:
        """Return how the biomarkers that `endpoint`'s scorer reads are measured; None if none is measured
        here.
        """
        settings = self.settings.endpoints[endpoint].biomarkers or self.settings.biomarkers
        reads_one = settings and any(column.name in BIOMARKERS for column in self.scorers[endpoint].columns)
        return settings if reads_one else None

    def list_scorer_inputs(self, endpoint: str) -> list[Column]:
        """Return the case columns that `endpoint`'s scorer needs, with slides or masks in place of
        biomarkers.
        """
        columns, measured = self.scorers[endpoint].columns, self.get_biomarker_settings(endpoint)
        return measured.substitute_file_columns(columns) if measured else list(columns)

    @property
    def context(self) -> Context:
        """Where this study's scorers run."""
        workspace, settings = self.workspace, self.settings
        return Context(
            root=workspace.root,
            files=workspace.root / Path(settings.intake.slide_folder).expanduser(),
            cache=workspace.cache,
            settle_s=settings.intake.settle_seconds,
            device=settings.compute.device,
            cluster=self.cluster,
            data_note=settings.study.data_note,
            progress=self.progress,
            gene_map=workspace.root / settings.intake.gene_map if settings.intake.gene_map else None,
        )

    def list_inputs(self, endpoint: str) -> list[Column]:
        """Return the case columns that `endpoint`'s decisions depend on."""
        columns = [*self.list_scorer_inputs(endpoint), *self.policies[endpoint].case_columns]
        return _deduplicate_columns([*columns, *self.list_eligibility_columns(endpoint)])

    def list_lock_inputs(self, lock: Lock) -> list[Column]:
        """Return the case columns that the decisions of `lock` depend on."""
        view = replace(self.under_lock(lock), locked_views=(self,))
        return view.list_inputs(lock.endpoint)

    def list_eligibility_columns(self, endpoint: str) -> list[Column]:
        """Return the columns of `endpoint`'s eligibility. They are text, unless a scorer or policy reads
        them.
        """
        if not (names := self.settings.endpoints[endpoint].eligibility):
            return []
        declared = {
            column.name.lower(): column
            for study in (self, *self.locked_views)
            for name in study.scorers
            for column in (*study.list_scorer_inputs(name), *study.policies[name].case_columns)
        }
        kinds = {name: declared[name.lower()].kind if name.lower() in declared else "text" for name in names}
        return [Column(name=name, kind=kind, optional=True) for name, kind in kinds.items()]

    def get_input_headers(self, endpoint: str) -> dict[str, str]:
        """Return the case file's header for each input of `endpoint`."""
        mapping = self.settings.intake.cases
        return {column.name: mapping.get(column.name, column.name) for column in self.list_inputs(endpoint)}

    @property
    def stored_columns(self) -> list[Column]:
        """What is stored with a case, beyond `CASE_FIELDS`. Other columns of a file are never read."""
        studies = (self, *self.locked_views)
        columns = [
            *(c for study in studies for name in study.scorers for c in study.list_scorer_inputs(name)),
            *(c for study in studies for policy in study.policies.values() for c in policy.case_columns),
            *(c for study in studies for name in study.scorers for c in study.list_eligibility_columns(name)),
            *SOURCE_COLUMNS,
            *(Column(name=name, kind="text") for name in self.settings.intake.subgroups),
        ]
        # A file's "Specimen" column may be mapped to another of our columns, such as case_id.
        used_headers = {normalize_header(self.settings.intake.cases.get(name, name)) for name in CASE_FIELDS}
        used_headers |= {normalize_header(self.settings.intake.cases.get(c.name, c.name)) for c in columns}
        if "specimen" in self.settings.intake.cases or "specimen" not in used_headers:
            columns.append(SPECIMEN_COLUMN)
        return _deduplicate_columns(columns)

    @property
    def matrix_layers(self) -> list[str]:
        """The inputs that arrive as omics matrices."""
        return [column.name for column in self.stored_columns if column.from_matrix]

    @property
    def group_columns(self) -> list[Column]:
        """What performance is broken down by."""
        names = {*(column.name for column in SOURCE_COLUMNS), *self.settings.intake.subgroups}
        return [column for column in self.stored_columns if column.name in names]

    def _check_columns(self) -> None:
        for name in self.scorers:
            measured, columns = self.get_biomarker_settings(name), self.scorers[name].columns
            if (
                measured
                and measured.segmenter
                and not measured.detector
                and "mtr" in [c.name for c in columns]
            ):
                raise CaselockError(f"caselock.toml: {name} reads mtr.\nSet detector under [biomarkers].")
        by_name = {column.name.lower(): column for column in self.stored_columns}
        for column in (
            *self.stored_columns,
            *(c for endpoint in self.scorers for c in self.list_inputs(endpoint)),
        ):
            name, first_declared = column.name, by_name[column.name.lower()]
            if name.lower() in _RESERVED or name.startswith(("#", "^", "*")):
                raise CaselockError(
                    f'caselock.toml: "{name}" cannot name an input or a subgroup.\n'
                    f'Use another name, and map it under [intake.cases]: other_name = "{name}".'
                )
            if (first_declared.name, first_declared.kind) != (name, column.kind):
                remedy = f'\nSpell both "{name.lower()}".' * (first_declared.name != name)
                raise CaselockError(f'caselock.toml: "{name}" is declared twice, in different ways.{remedy}')
        for scorer in self.scorers.values():
            if isinstance(scorer, TherapySettings):
                from caselock.tabular.therapy.inputs import refuse_late_names

                names = (column.name for column in scorer.columns)
                refuse_late_names(names, self.settings.intake.cases, scorer.never_features)
        known = [*CASE_FIELDS, *(column.name for column in by_name.values())]
        for name in self.settings.intake.cases.keys() - known:
            raise CaselockError(
                f"caselock.toml: intake.cases.{name}: unknown key{suggest_close_match(name, known)}\n"
                "If no endpoint reads it any more, delete that line. Otherwise our name goes on the left, "
                "and your file's on the right."
            )


def _deduplicate_columns(columns: Iterable[Column]) -> list[Column]:
    first_by_name: dict[str, Column] = {}
    for column in columns:
        first_by_name.setdefault(column.name, column)
    return list(first_by_name.values())


def read_template(name: str) -> str:
    """Return the caselock.toml of the template `name`. Raise `CaselockError` if there is none."""
    templates = {
        file.name.removesuffix(".toml"): file for file in (files(__package__) / "templates").iterdir()
    }
    if name not in templates:
        raise CaselockError(f'There is no template "{name}". There are: {", ".join(sorted(templates))}.')
    return templates[name].read_text("utf-8")
