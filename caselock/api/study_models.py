"""The `export model` command, as a method."""

from caselock.api.arguments import PathInput, resolve_path
from caselock.api.result import Result
from caselock.api.workspace import WorkspaceStudy, use_current_settings


class ModelMethods(WorkspaceStudy):
    """The method of `Study` that saves a model to one file."""

    @use_current_settings
    def export_model(
        self,
        path: PathInput,
        *,
        endpoint: str | None = None,
        latest: bool = False,
        by: str | None = None,
        reason: str | None = None,
    ) -> Result:
        """Save the current lock's model, or without a lock the one last trained, for `caselock.load_model`.

        Args:
            path: The file to write, whose name ends in .caselock.
            endpoint: The endpoint, if several have a model.
            latest: Save the model last trained, even if another is locked.
            by: The name under which the export is logged. Default: the system's user.
            reason: The logged reason for an unblinding.
        """
        from caselock.api.saved_models import build_model_result
        from caselock.tasks.saved_models.export import export_model

        model_path = resolve_path(path)
        return build_model_result(export_model(self, model_path, endpoint, latest, by, reason), model_path)
