"""Public data, through the commands. The larger runs are in benchmarks/slide_accuracy.py."""

from dataclasses import replace

import numpy as np
import polars as pl

from benchmarks.idc_slides import SETTINGS, construct_slides
from benchmarks.slide_accuracy import run_idc_study
from caselock.demos.slide_data import write_untrained_encoder
from caselock.schemas.mil import MilSettings
from caselock.slides.training import train_classifier
from caselock.tasks.study import Study


def test_attention_is_highest_on_the_carcinoma_of_constructed_slides(shared_data, tmp_path, cli):
    """Random filters are fast, and respond to colour and density, which is enough to beat chance."""
    extra_settings = 'scorer.encoder.folder = "encoder"\nscorer.training.patience = 4'
    study = Study.create(tmp_path / "study", SETTINGS.format(encoder="untrained") + extra_settings)
    write_untrained_encoder(study.workspace.root / "encoder")
    patches = shared_data / "slides" / "idc_patches" / "patches.parquet"
    cases = list(construct_slides(patches, study.context.files, max_patches=16, patient_count=120))
    result = run_idc_study(study.workspace.root, cases, cli, step="score")
    assert (result["prospective_cases"], result["unscored"]) == (60, 0)
    assert result["prospective_auc"] > 0.6
    assert result["tile_auc"] > 0.65


def test_the_ucsb_bags_are_learnt_although_their_features_are_not_standardised(shared_data):
    file = shared_data / "slides" / "ucsb_bags" / "ucsb_breast_cancer.csv.gz"
    rows = pl.read_csv(file, has_header=False, infer_schema_length=None).to_numpy()
    bags = [rows[rows[:, 1] == bag] for bag in np.unique(rows[:, 1])]
    settings = MilSettings(folds=5, max_epochs=3)
    fitted = train_classifier([bag[:, 2:] for bag in bags], [bag[0, 0] for bag in bags], settings=settings)
    assert fitted.held_out.auc > 0.72
    in_float64 = replace(fitted.model, precision="float64")
    errors = [fitted.model.predict(bag[:, 2:]).score - in_float64.predict(bag[:, 2:]).score for bag in bags]
    assert 0 < np.abs(errors).max() < 1e-6
