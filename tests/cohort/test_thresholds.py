import pytest

from countihc.cohort.sample_sheet import list_rows, read_cohort
from countihc.config.settings import load_settings
from countihc.errors import InputError

MARKER_CONFIG = {"markers": {"er": {"threshold": 0.15}}}


def read_thresholds(directory, cells, **config):
    """Return the threshold and intensity bounds of a one-row sheet that has `cells` in those two columns."""
    sheet_path = directory / "sheet.csv"
    sheet_path.write_text(f"path,marker,Threshold,Intensity bounds\na.svs,er,{cells}\n")
    (entry,) = read_cohort([(row, load_settings(config)) for row in list_rows(str(sheet_path))])
    return entry.threshold, entry.intensity_bounds


def test_defaults(tmp_path):
    assert read_thresholds(tmp_path, ",") == (None, (0.2, 0.4, 0.6))


@pytest.mark.parametrize(
    ("cells", "config", "expected"),
    [(",", MARKER_CONFIG, 0.15), (",", MARKER_CONFIG | {"threshold": 0.25}, 0.25), ("0.3,", {"threshold": 0.25}, 0.3)],
)
def test_threshold_precedence(tmp_path, cells, config, expected):
    assert read_thresholds(tmp_path, cells, **config)[0] == expected


@pytest.mark.parametrize("raw_value", ["0.1 0.3 0.5", '"0.1,0.3,0.5"', '"0,1; 0,3; 0,5"', '"0.1, 0.3, 0.5"'])
def test_intensity_bounds_formats(tmp_path, raw_value):
    assert read_thresholds(tmp_path, f",{raw_value}", threshold=0.25) == (0.1, (0.1, 0.3, 0.5))


@pytest.mark.parametrize("cells", ["20,", ",0.5 0.3 0.1", ",0.2"])
def test_invalid_values(tmp_path, cells):
    with pytest.raises(InputError, match="must be"):
        read_thresholds(tmp_path, cells)
