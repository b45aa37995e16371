"""The items of a model card, numbered as in TRIPOD+AI (Collins and others, BMJ 2024;385:e078378).

The descriptions are caselock's own summaries, and do not replace the checklist's wording.
"""

from typing import NamedTuple


class ItemDefinition(NamedTuple):
    """One item. `key` names its text in caselock.toml."""

    number: str
    key: str
    description: str


def _define_items(*rows: tuple[str, str, str]) -> tuple[ItemDefinition, ...]:
    return tuple(map(ItemDefinition._make, rows))


SECTIONS = {
    "Title and abstract": _define_items(
        ("1", "title", "A title that names the kind of study, the patients and the outcome"),
        ("2", "abstract", "A short summary of the aim, data, method and results"),
    ),
    "Introduction": _define_items(
        ("3a", "background", "The clinical problem, why a model is needed, and which others exist"),
        ("3b", "intended_use", "Whom the model is for, at which step of their care, and who uses it"),
        ("3c", "inequalities", "Known differences in health or care between groups of these patients"),
        ("4", "objectives", "The aims, and whether the model is built here, tested here, or both"),
    ),
    "Methods": _define_items(
        ("5a", "data_sources", "Where each cohort came from, why it was used, and how typical it is"),
        ("5b", "dates", "When enrolment began and ended, and when follow-up ended"),
        ("6a", "setting", "The kind of care, and how many centres took part and where"),
        ("6b", "eligibility", "Who could be included"),
        ("6c", "treatments", "What treatment the patients had, and how the analysis allowed for it"),
        ("7", "data_preparation", "How the data were checked and prepared, and whether alike for all groups"),
        ("8a", "outcome", "What is predicted, why, and how and when it was established in each group"),
        ("8b", "outcome_assessors", "Who judged the outcome, if that takes judgement"),
        ("8c", "outcome_blinding", "How those who judged the outcome were kept unaware of the predictions"),
        (
            "9a",
            "predictor_selection",
            "How the candidate inputs were chosen, including any earlier screening",
        ),
        ("9b", "predictors", "What each input is, and how, when and with what blinding it was measured"),
        ("9c", "predictor_assessors", "Who assessed the inputs, if that takes judgement"),
        ("10", "sample_size", "Why the cohorts have these sizes, and why that is enough"),
        ("11", "missing_data", "What was done about missing values, and why any data were left out"),
        ("12a", "partitions", "Which data served which purpose"),
        ("12b", "transformations", "How the inputs were coded, scaled or transformed"),
        ("12c", "model_building", "The kind of model and why, its fitting and tuning, and its internal test"),
        ("12d", "cluster_methods", "How variation between hospitals or other clusters was treated"),
        ("12e", "measures", "The measures and plots of performance, and why they were chosen"),
        ("12f", "updating_methods", "Any change to the model, such as recalibration, made after testing it"),
        ("12g", "prediction_method", "How the evaluated predictions were computed"),
        ("13", "class_imbalance", "Any correction for a rare class, and any recalibration after it"),
        ("14", "fairness", "What was done to make the model fair, and why"),
        ("15", "model_output", "What the model returns, and how any thresholds were set"),
        ("16", "cohort_differences", "How the test data differ from the development data in design"),
        ("17", "ethics", "The approving committee, and the patients' consent or its waiver"),
    ),
    "Open science": _define_items(
        ("18a", "funding", "Who paid for the study, and what part they had in it"),
        ("18b", "conflicts", "The authors' competing interests"),
        ("18c", "protocol", "Where the protocol is, or that there is none"),
        ("18d", "registration", "The registry and number, or that the study is not registered"),
        ("18e", "data_sharing", "Whether and how others can get the data"),
        ("18f", "code_sharing", "Whether and how others can get the analysis code"),
    ),
    "Patients and the public": _define_items(
        ("19", "patient_involvement", "What part patients or the public had in the study, if any"),
    ),
    "Results": _define_items(
        ("20a", "participant_flow", "How many patients entered, were left out and had the outcome"),
        ("20b", "characteristics", "The patients of each cohort: demographics, inputs, treatment and gaps"),
        ("20c", "cohort_comparison", "The test patients' inputs and outcomes beside those in development"),
        ("21", "analysis_sizes", "The numbers of patients and outcomes in each analysis"),
        ("22", "model_access", "The complete model, and on what terms others may use it"),
        ("23a", "performance", "Performance with intervals, overall and in important subgroups"),
        ("23b", "cluster_results", "How performance varies between hospitals or other clusters"),
        ("24", "updating_results", "Any updated model, and how it performs"),
    ),
    "Discussion": _define_items(
        (
            "25",
            "interpretation",
            "What the results mean, for fairness too, beside the aims and other studies",
        ),
        ("26", "limitations", "The study's weaknesses, and what they do to bias, precision and generality"),
        ("27a", "poor_inputs", "How to recognise and treat inputs that are poor or absent in use"),
        ("27b", "user_expertise", "What users must do with the inputs or the model, and with what training"),
        ("27c", "next_steps", "The research that should follow"),
    ),
}
ITEM_KEYS = tuple(item.key for items in SECTIONS.values() for item in items)
