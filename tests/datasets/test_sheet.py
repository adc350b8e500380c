import pytest

from countihc.config.training import LabelSet
from countihc.datasets.sheet import read_labels, validate_disjoint_splits
from countihc.errors import InputError


def write_sheet(directory, *rows):
    """Write a label sheet of `rows`, and the empty file `a` that they refer to."""
    directory.mkdir(exist_ok=True)
    (directory / "a").touch()
    (directory / "labels.csv").write_text("\n".join(["image,points,case,split", *rows]))
    return directory / "labels.csv"


def test_default_split_by_case(tmp_path):
    rows = read_labels(write_sheet(tmp_path, *(f"a,a,c{index // 3}," for index in range(30))))
    val_cases = [row.case for row in rows if row.split == "val"]
    assert len(set(val_cases)) == 2
    assert len(val_cases) == 6


def test_folds_exclude_test_split(tmp_path):
    path = write_sheet(tmp_path, "a,a,t,Test", *(f"a,a,c{index},train" for index in range(7)))
    val_cases = [row.case for index in range(3) for row in read_labels(path, fold=(index, 3)) if row.split == "val"]
    assert sorted(val_cases) == [f"c{index}" for index in range(7)]


def test_case_in_two_splits(tmp_path):
    with pytest.raises(InputError, match="both train and val"):
        read_labels(write_sheet(tmp_path, "a,a,c,train", "a,a,c,val"))


def test_case_in_two_sheets(tmp_path):
    train_set, val_set = (
        LabelSet(path=str(write_sheet(tmp_path / split, f"a,a,P1,{split}"))) for split in ("train", "val")
    )
    with pytest.raises(InputError, match="the case 'P1' trained on"):
        validate_disjoint_splits((train_set, val_set))
    validate_disjoint_splits((train_set, val_set.model_copy(update={"own_cases": True})))
