"""The public cohorts on which response models are compared, as pairs of training and left-out patients.

ARTemis is absent, and so are the "Sammut2021Val" tables, which contain its patients.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import polars as pl

SUBTYPES = ("ER-HER2-", "ER-HER2+", "ER+HER2+")


@dataclass(frozen=True)
class Split:
    """A `train` table with the columns pCR and cohort, and the `test` table of the `study` left out."""

    design: str
    study: str
    subtype: str
    train: pl.DataFrame
    test: pl.DataFrame


def iter_splits(data: Path) -> Iterator[Split]:
    """Yield the splits of the three designs, from the files under `data`."""
    for subtype in SUBTYPES:
        gdph = _read_mopcr_table(next(data.glob(f"mopcr_gdph/train/*{subtype}*")))
        paths = sorted(data.glob(f"mopcr_gdph/external/table.1-1.*{subtype}*"))
        externals = {path.name.split("Val_")[1].split(".")[0]: _read_mopcr_table(path) for path in paths}
        for study, table in externals.items():
            yield Split("single", study, subtype, gdph.with_columns(cohort=pl.lit("GDPH")), table)
        # The external tables hold each gene's RNA under these names.
        cohorts = {
            study: table.drop("meth_MKI67", strict=False).rename(
                lambda name: name.replace("meth_", "rna_").replace("Ki-67", "rna_MKI67")
            )
            for study, table in externals.items()
        }
        cohorts["GDPH"] = gdph.select("pCR", "T", "N", "G3", "^rna_.*$")
        yield from _leave_out_each("pooled", subtype, cohorts)
    yield from _leave_out_each("clinical", "all", _read_clinical_cohorts(data))


def _leave_out_each(design: str, subtype: str, cohorts: Mapping[str, pl.DataFrame]) -> Iterator[Split]:
    tables = [table.with_columns(cohort=pl.lit(study)) for study, table in cohorts.items()]
    pooled = pl.concat(tables, how="diagonal_relaxed")
    for study in cohorts:
        yield Split(
            design, study, subtype, pooled.filter(pl.col("cohort") != study), pooled.filter(cohort=study)
        )


def _read_mopcr_table(path: Path) -> pl.DataFrame:
    table = pl.read_csv(path, separator="\t", null_values=["NA", ""], infer_schema=False).drop("SampleID")
    return table.rename(lambda name: name.split("@")[0]).cast(pl.Float64).drop_nulls("pCR")


def _read_clinical_cohorts(data: Path) -> dict[str, pl.DataFrame]:
    """Return five cohorts with the same coding. T is 1 for a tumour over 5 cm, or T3 or T4."""

    def parse_number(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Float64, strict=False)

    def parse_grade(name: str) -> pl.Expr:
        return pl.col(name).replace_strict({"1": 1, "2": 2, "3": 3, "I": 1, "II": 2, "III": 3}, default=None)

    def parse_status(name: str) -> pl.Expr:
        codes = {"1": 1, "positive": 1, "Pos": 1, "0": 0, "-1": 0, "negative": 0, "Neg": 0}
        return pl.col(name).replace_strict(codes, default=None)

    def read_cohort(name: str, er: str, her2: str, **columns: pl.Expr) -> pl.DataFrame:
        table = pl.read_csv(data / name, separator="\t" if name.endswith("tsv") else ",", infer_schema=False)
        columns = {
            "pCR": parse_number("resp.pCR"),
            "ER": parse_status(er),
            "HER2": parse_status(her2),
        } | columns
        return table.select(**columns).cast(pl.Float64).drop_nulls("pCR")

    return {
        "Sammut2021Dis": read_cohort(
            "fdr_transneo_artemis/clin_TransNEO.csv",
            "ER.status",
            "HER2.status",
            age=parse_number("Age.at.diagnosis"),
            T=parse_number("Size.at.diagnosis") > 50,
            N=parse_status("LN.at.diagnosis"),
            grade=parse_grade("Grade.pre.chemotherapy"),
        ),
        "GSE41998": read_cohort(
            "fdr_geo_clinical/GSE41998.csv",
            "Er",
            "Her2stat",
            age=parse_number("Age"),
            T=pl.col("Basetms").str.starts_with(">"),
        ),
        "GSE22226": read_cohort(
            "fdr_geo_clinical/GSE22226.csv",
            "er",
            "her2",
            age=parse_number("Age_Ch2"),
            T=parse_number("clinical_t_stage") >= 3,
            grade=parse_grade("histologic_grade"),
        ),
        "GSE22358": read_cohort(
            "fdr_geo_clinical/GSE22358.csv",
            "er",
            "her2",
            T=parse_number("tumor_size_cm") > 5,
            grade=parse_grade("Grade_Ch2"),
        ),
        "GDPH": read_cohort(
            "mopcr_gdph/gdph_149_all_markers.tsv",
            "ER_Status",
            "HER2_Status",
            pCR=pl.col("pCR") == "pCR",
            age=parse_number("Age"),
            T=pl.col("T").str.contains("[34]"),
            N=pl.col("N") != "N0",
            grade=parse_grade("Histologic_Grade"),
        ),
    }
