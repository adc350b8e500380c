import pytest

from countihc.models.runner import read_cpu_features


@pytest.mark.parametrize(
    ("cpuinfo", "expected"),
    [
        ("processor\t: 0\nflags\t\t: avx2 avx512_vnni\nvmx flags\t: ept\n", {"avx2", "avx512_vnni"}),
        ("processor\t: 0\nFeatures\t: fp asimd\n", set()),
    ],
    ids=["x86", "arm"],
)
def test_cpu_features(cpuinfo, expected, tmp_path):
    (tmp_path / "cpuinfo").write_text(cpuinfo)
    assert read_cpu_features(tmp_path / "cpuinfo") == expected


def test_cpu_features_missing_file(tmp_path):
    assert read_cpu_features(tmp_path / "cpuinfo") == set()
