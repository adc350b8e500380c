"""Every status reason and QC finding, gathered from the modules that define them."""

from countihc.qc.artefacts import ExcessiveArtefacts
from countihc.qc.base import QcFinding, StatusReason
from countihc.qc.controls import PossibleControl
from countihc.qc.cores import MissingCore, NoCoreMap, UncertainCores, UncertainGrid
from countihc.qc.counterstain import NoCounterstain
from countihc.qc.pigment import Pigment
from countihc.qc.review_reasons import (
    CorruptEventLog,
    ExcludedCore,
    MissingEvents,
    Rejected,
    StaleCorrections,
    StaleDecision,
    UnreviewedFindings,
    UnreviewedParts,
)
from countihc.qc.scale import WrongScale
from countihc.qc.stain_colour import SwappedChannels, UnknownStain
from countihc.qc.stain_pattern import MisplacedStain
from countihc.qc.stain_profile import CalibrationMismatch
from countihc.qc.status_reasons import (
    MultiplePatients,
    MultiSceneAnnotations,
    NoReference,
    OverlappingRows,
    StaleCounts,
    StepFailure,
    TooFewCells,
    UnvalidatedFallbackModel,
)
from countihc.qc.tumour_calls import ExcludedDenseRegions, UncertainTumourCalls

__all__ = [
    "StatusReason",
    "StaleCorrections",
    "CorruptEventLog",
    "StaleDecision",
    "QcFinding",
    "UncertainCores",
    "UncertainGrid",
    "UncertainTumourCalls",
    "ExcludedCore",
    "ExcessiveArtefacts",
    "MultiplePatients",
    "MisplacedStain",
    "MissingEvents",
    "MissingCore",
    "NoCoreMap",
    "NoCounterstain",
    "NoReference",
    "StaleCounts",
    "MultiSceneAnnotations",
    "OverlappingRows",
    "UnreviewedParts",
    "Pigment",
    "PossibleControl",
    "Rejected",
    "ExcludedDenseRegions",
    "StepFailure",
    "SwappedChannels",
    "TooFewCells",
    "UnknownStain",
    "CalibrationMismatch",
    "UnreviewedFindings",
    "UnvalidatedFallbackModel",
    "WrongScale",
]
