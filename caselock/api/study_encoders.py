"""The command `slides compare`, as a method."""

from __future__ import annotations

from caselock.api.arguments import Names, PathInput, convert_to_names
from caselock.api.evidence import build_report_result
from caselock.api.result import Result
from caselock.api.workspace import WorkspaceStudy, use_current_settings
from caselock.runtime.names import check_choice


class EncoderMethods(WorkspaceStudy):
    """The comparison of slide encoders in a `Study`."""

    @use_current_settings
    def compare_encoders(
        self,
        encoders: Names,
        *,
        endpoint: Names | None = None,
        cohort: Names | None = None,
        figures: PathInput | None = None,
    ) -> Result:
        """Train each slide endpoint with each encoder, and compare the first encoder with the others.

        Args:
            encoders: Presets, hub repositories, directories or adapters. A single adapter is compared with
                its base.
            endpoint: The endpoints. Default: all that read slides.
            cohort: The cohorts to evaluate on: "training", "calibration" or "external". Default: training,
                or calibration if an encoder is an adapter.
            figures: A directory in which to write each figure as SVG.

        Returns:
            The comparison. Its table "task_gains" has the gain in AUC for each endpoint.

        Raises:
            CaselockError: A name is unknown, only one encoder is given, or no endpoint can be compared.
        """
        from caselock.tasks.adaptation.compare_encoders import compare_encoders

        cohorts = convert_to_names(cohort)
        for name in cohorts:
            check_choice("cohort", name, ("training", "calibration", "external"))
        with self._use_cluster() as study:
            report, page = compare_encoders(
                study, convert_to_names(encoders), convert_to_names(endpoint), cohorts
            )
        return build_report_result(report, page, figures)
