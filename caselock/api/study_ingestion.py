"""The methods of `Study` that ingest cases, outcomes, matrices and reads."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from caselock.api.arguments import (
    Data,
    build_source,
    expand_keywords,
    resolve_input,
    resolve_matrix,
)
from caselock.api.readers import ReaderStudyOptions, build_readers_result, parse_reads_options
from caselock.api.result import Result
from caselock.api.study_hl7 import Hl7Methods
from caselock.api.study_interfaces import InterfaceMethods
from caselock.api.workspace import use_current_settings
from caselock.errors import OptionError
from caselock.reports import summaries

if TYPE_CHECKING:
    from caselock.intake.frames import TableInput
    from caselock.schemas.records import BatchSummary, Cohort


class IngestionMethods(InterfaceMethods, Hl7Methods):
    """The methods of `Study` that ingest cases, outcomes, matrices and reads."""

    @use_current_settings
    def ingest_cases(
        self,
        data: TableInput,
        cohort: Cohort | None = None,
        *,
        move: bool = False,
        correct_patient_ids: bool = False,
    ) -> Result:
        """Validate and store cases. An invalid row is quarantined, and the others are accepted.

        Args:
            data: A path or a frame with `case_id`, `patient_id`, `accessioned_at` and the scorer's inputs.
            cohort: "training", "calibration", "external" or "prospective" (the default). A case that is
                already stored keeps its cohort.
            move: Move cases that are stored in another cohort to `cohort`.
            correct_patient_ids: Accept a changed `patient_id` as a correction, instead of quarantining the
                row.

        Returns:
            The numbers of rows `received`, `accepted`, `repeated` and `quarantined`.

        Raises:
            FileError: The table is rejected entirely, and nothing is stored.
        """
        from caselock.tasks.ingest_cases import ingest_cases

        if move and cohort is None:
            raise OptionError("--move needs --cohort.")
        source = resolve_input(data)
        if not (move or correct_patient_ids) and (result := self._try_ingest_messages(source, cohort)):
            return result
        return self._build_batch_result(ingest_cases(self, source, cohort, move, correct_patient_ids))

    @use_current_settings
    def ingest_outcomes(self, data: TableInput) -> Result:
        """Validate and store reference labels.

        Args:
            data: A path or a frame with `case_id`, `endpoint`, `label` and `reported_at`.

        Returns:
            The numbers of rows `received`, `accepted`, `repeated` and `quarantined`.

        Raises:
            FileError: The table is rejected entirely, and nothing is stored.
        """
        from caselock.tasks.ingestion.outcomes import ingest_outcomes

        source = resolve_input(data)
        return self._try_ingest_messages(source) or self._build_batch_result(ingest_outcomes(self, source))

    def _try_ingest_messages(self, source: TableInput, cohort: Cohort | None = None) -> Result | None:
        """Ingest `source` if it is a FHIR bundle or a file of HL7 messages, which are always prospective."""
        from caselock.intake.fhir import is_bundle
        from caselock.intake.hl7.files import is_message_file

        if not isinstance(source, Path):
            return None
        if is_bundle(source):
            return self.ingest_fhir(source, cohort)
        return (
            self.ingest_hl7(source) if cohort in (None, "prospective") and is_message_file(source) else None
        )

    @use_current_settings
    def ingest_matrix(self, data: TableInput, layer: str) -> Result:
        """Store each sample of an omics matrix as the profile of the case with that id.

        Args:
            data: A path or a frame, in either orientation. A pandas index holds the row labels.
            layer: The kind of values, such as "rna".

        Returns:
            The numbers of samples `received`, `accepted` and `repeated`.

        Raises:
            CaselockError: No endpoint reads `layer`, or `data` does not suit it.
        """
        from caselock.intake.table import require_closed_file
        from caselock.tasks.omics.ingest import ingest_matrix

        require_closed_file(path := resolve_matrix(data))
        return self._build_batch_result(ingest_matrix(self, path, layer))

    @expand_keywords(ReaderStudyOptions)
    @use_current_settings
    def ingest_reads(self, data: Data, name: str = "study", **options: Unpack[ReaderStudyOptions]) -> Result:
        """Store a reader study with the options for its analysis, and write its report in the workspace.

        Args:
            data: Anything that `analyze_readers` takes.
            name: The reader study's name in the ledger. Using a name again stores a new version.
            **options: See `ReaderStudyOptions`.

        Returns:
            The result of `analyze_readers`.
        """
        from caselock.tasks.readers.studies import ingest_reads

        source = build_source(data, options)
        return build_readers_result(*ingest_reads(self, source, name, *parse_reads_options(source, options)))

    def _build_batch_result(self, batch: BatchSummary) -> Result:
        return self._build_result("ingest", dict(batch), summaries.summarise_batch(batch), raw=batch)
