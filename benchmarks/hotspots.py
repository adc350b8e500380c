"""Grade simulated sections of 100 mm², with and without a hotspot: python benchmarks/hotspots.py [RUNS [FIRST_SEED]]"""

import sys
from typing import NamedTuple

import numpy as np

from countihc.config.settings import load_settings
from countihc.detection.nuclei import Nuclei
from countihc.scoring.hotspot import select_hotspot

CELL_COUNT, SIDE_UM = 500_000, 10_000


class Scenario(NamedTuple):
    """The positive fractions of a section and of its spot. With `is_exact`, the spot has exactly that fraction."""

    background_fraction: float
    spot_cell_count: int = 0
    spot_fraction: float = 0
    is_exact: bool = False


SCENARIOS = {
    "1%, uniform": Scenario(0.01),
    "1.5%, uniform": Scenario(0.015),
    "2%, uniform": Scenario(0.02),
    "16%, uniform": Scenario(0.16),
    "18%, uniform": Scenario(0.18),
    "1%, and 500 cells with exactly 5%": Scenario(0.01, 500, 0.05, is_exact=True),
    "1%, and 500 cells each with a probability of 5%": Scenario(0.01, 500, 0.05),
    "1.5%, and 2,000 cells each with a probability of 4%": Scenario(0.015, 2000, 0.04),
    "16%, and 5,000 cells each with a probability of 30%": Scenario(0.16, 5000, 0.3),
}


def simulate_section(scenario: Scenario, rng: np.random.Generator) -> Nuclei:
    """Return uniformly scattered cells at 1 µm per pixel, with the spot of `scenario` at a random position."""
    x, y = rng.random(CELL_COUNT) * SIDE_UM, np.sort(rng.random(CELL_COUNT)) * SIDE_UM
    is_positive = rng.random(CELL_COUNT) < scenario.background_fraction
    if spot_size := scenario.spot_cell_count:
        centre_x, centre_y = rng.uniform(0.1, 0.9, 2) * SIDE_UM
        spot_indices = np.argpartition(np.hypot(x - centre_x, y - centre_y), spot_size)[:spot_size]
        draws = rng.permutation(spot_size) / spot_size if scenario.is_exact else rng.random(spot_size)
        is_positive[spot_indices] = draws < scenario.spot_fraction
    return Nuclei.from_positions(x, y, is_positive)


run_count = int(sys.argv[1]) if sys.argv[1:] else 200
first_seed = int(sys.argv[2]) if sys.argv[2:] else 100_000
marker = load_settings({}).markers["ki67_net"]

print("| Positive cells | Grades | Mean `hotspot_score` | Median `hotspot_cells` |\n| --- | --- | --- | --- |")
for scenario_index, (label, scenario) in enumerate(SCENARIOS.items()):
    generators = (np.random.default_rng([first_seed + run, scenario_index]) for run in range(run_count))
    hotspots = [select_hotspot(simulate_section(scenario, rng), mpp=1, count=500) for rng in generators]
    names = [marker.categories[marker.get_grade(hotspot.score)].name for hotspot in hotspots]
    grades = ", ".join(f"{names.count(name)} {name}" for name in sorted(set(names)))
    mean_score = np.mean([hotspot.score for hotspot in hotspots])
    median_cell_count = np.median([hotspot.cells for hotspot in hotspots])
    print(f"| {label} | {grades} | {mean_score:.1f} | {median_cell_count:,.0f} |", flush=True)
