import pyarrow as pa

from countihc.io.files import write_parquet
from countihc.report.history import record_changes


def make_tables(slide_scores, case_scores):
    return {
        "slides": pa.table({"slide_id": list(slide_scores), "score": list(slide_scores.values())}),
        "cases": pa.table(
            {"case_id": list(case_scores), "marker": ["ki67"] * len(case_scores), "score": list(case_scores.values())}
        ),
        "regions": pa.table({"slide_id": ["tma"], "region_id": ["A-1"]}),
    }


def test_changed_cases_listed_with_slides(tmp_path):
    for name, table in make_tables({"tma": 19.6, "a": 5.0}, {"P03": 35.4, "P04": 2.7, "a": 5.0}).items():
        write_parquet(tmp_path / f"{name}.parquet", table)
    lines = record_changes(tmp_path, make_tables({"tma": 21.6, "a": 6.0}, {"P03": 2.7, "a": 6.0}), is_update=False)
    assert lines[1:3] == ["Changed 1 case: P03 ki67 (score 35.4 to 2.7).", "Dropped 1 case: P04 ki67."]
