"""The serialisable description of a training run, which every process receives."""

from pathlib import Path

from caselock.schemas.adapt import Provenance, Resources
from caselock.schemas.frozen import Frozen
from caselock.slides.adapt.samples import Sample
from caselock.slides.digests import digest_values


class Job(Frozen):
    """A run's inputs and resources, its output file `adapter`, and its working directory `work`."""

    provenance: Provenance
    samples: tuple[Sample, ...]
    resources: Resources
    adapter: Path
    work: Path

    @property
    def key(self) -> str:
        """The digest of everything that determines the result. A checkpoint must have the same key."""
        settings_json = self.provenance.model_dump_json(include={"base_digest", "settings"})
        return digest_values([settings_json, *(sample.file.name for sample in self.samples)])

    @property
    def checkpoint(self) -> Path:
        """The path of the checkpoint file."""
        return self.work / "checkpoint.safetensors"
