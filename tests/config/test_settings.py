import re

import pytest
import yaml
from helpers import ROOT

from countihc.config.settings import load_settings
from countihc.errors import InputError


def test_documented_defaults():
    config = yaml.safe_load(re.sub(r"(?m)^# (?=\w+:|  )", "", (ROOT / "config/config.yaml").read_text()))
    assert config["scoring"]["hotspot_cells"] == 500
    assert load_settings(config).model_dump() == load_settings({}).model_dump()


def test_unknown_key_suggestion():
    with pytest.raises(InputError, match="scoring.hotspot_cell: .* hotspot_cells"):
        load_settings({"scoring": {"hotspot_cell": 100}})


@pytest.mark.parametrize(
    ("marker", "grades"),
    [
        ("ki67", {0: 0, 5: 0, 5.01: 1, 29.99: 1, 30: 2}),
        ("ki67_net", {2.99: 0, 3: 1, 20: 1, 20.01: 2}),
        ("pdl1", {0.99: 0, 1: 1, 49.99: 1, 50: 2}),
        ("er", {0.99: 0, 1: 1, 10: 1, 10.01: 2}),
        ("pr", {0.99: 0, 1: 1}),
    ],
)
def test_category_cut_offs(marker, grades):
    rule = load_settings({}).markers[marker]
    assert {score: rule.get_grade(score) for score in grades} == grades


def test_built_in_marker_override():
    overrides = {"Ki-67": {"categories": [{"name": "low", "below": 20}, {"name": "high"}]}}
    rule = load_settings({"markers": overrides}).markers["ki67"]
    assert (rule.model, rule.cut_offs) == ("nuclear", [20])
    with pytest.raises(InputError, match="must rise"):
        load_settings({"markers": {"ki67": {"categories": [{"name": "low", "below": 20}]}}})
