"""The model card. A model directory holds `card.json`, `weights.safetensors`, `anchors.safetensors`, `fast.onnx`."""

from pathlib import Path
from typing import Any

from countihc.config.base import ConfigSection
from countihc.config.scoring import StainPattern
from countihc.config.training import Student
from countihc.errors import InputError
from countihc.io.files import compute_digest, compute_file_hash, read_json, write_json
from countihc.legacy.model_card import upgrade_card

BUNDLED_DIRECTORY = Path(__file__).parent / "bundled"
CARD_FILENAME = "card.json"
WEIGHTS_FILENAME = "weights.safetensors"
ANCHORS_FILENAME = "anchors.safetensors"
ONNX_FILENAME = "fast.onnx"
README_FILENAME = "README.md"
MODEL_FILENAMES = (WEIGHTS_FILENAME, ANCHORS_FILENAME, ONNX_FILENAME, README_FILENAME, CARD_FILENAME)
CARD_VERSION = 2
# Values of a card's `precision`. Only earlier releases quantised weights to the full int8 range.
FLOAT32, INT8, INT8_FULL_RANGE = "float32", "int8 with 7-bit weights", "int8"
HALO_PX = 64
STEP_PX = 64
FROZEN_TUMOUR_BRANCH_LIMIT = (
    "The tumour call is the parent's: the labels have too few other nuclei to teach it. To teach it, mark areas that "
    "take in stroma and lymphocytes."
)
UNTRAINED_TUMOUR_BRANCH_LIMIT = (
    "It may call any nucleus tumour, so outline the tumour. Its parent had no tumour branch, and the labels have too "
    "few other nuclei to teach one: start from `nuclear`, or mark areas that take in stroma and lymphocytes."
)


def get_class_names(pattern: str | None) -> list[str]:
    """Return the class names of the stain `pattern`, in the order of a model's output channels."""
    return ["nucleus"] if pattern == "he" else ["positive", "negative"]


class DensityOnlyParameters(ConfigSection):
    """Counting parameters of a format version 1 model, whose only output is the density of the counted cells.

    Density below `floor` cells per 3 x 3 blocks is zeroed, and the remainder is multiplied by each class's `gain`.
    """

    floor: float
    gain: list[float]


class DataSet(ConfigSection):
    """The provenance of one label set that a model was trained or evaluated on."""

    name: str
    credit: str
    terms: str
    simulated: bool
    checksum: str
    train_cases: int
    held_out_cases: int


class ModelCard(ConfigSection):
    """A model's classes, inference parameters, provenance and evaluation results."""

    name: str
    marker: str
    pattern: StainPattern
    classes: list[str]
    student: Student
    counts_he: bool = False
    detection_threshold: float = 0
    tumour_threshold: float = 0
    density_only: DensityOnlyParameters | None = None
    precision: str
    hashes: dict[str, str]
    strategy: str
    teachers: dict[str, str]
    data: list[DataSet]
    simulated_stain: bool
    results: dict[str, dict[str, Any]] = {}
    index_error: float | None = None
    limits: list[str]
    terms: str
    recipe: dict[str, Any]

    @property
    def patterns(self) -> list[StainPattern]:
        """The stain patterns that the model supports, the primary one first."""
        return [self.pattern, "he"] if self.counts_he and self.pattern != "he" else [self.pattern]

    def get_validated_marker(self, pattern: StainPattern) -> str | None:
        """Return the marker for which the card has results on real labels of `pattern`, or None.

        An IHC pattern requires results on labels with stain classes.
        """
        real_results = [result for result in self.results.values() if not result["simulated"]]
        if pattern != "he":
            return self.marker if any("index_mae" in result for result in real_results) else None
        if self.pattern == "he":
            return self.marker if real_results else None
        return "he" if any(result.get("he") for result in real_results) else None

    @property
    def step_px(self) -> int:
        """The spacing of the grid to which tiles are aligned: for a fixed window, the window without its halo."""
        window_px = self.student.window_px
        return (window_px - 32) // STEP_PX * STEP_PX if window_px else STEP_PX

    @property
    def halo_px(self) -> int:
        """The width of the context that is read around a tile and not counted."""
        return (self.student.window_px - self.step_px) // 2 if self.student.window_px else HALO_PX


def list_bundled_models() -> list[str]:
    """Return the names of the models that are installed with the package."""
    return sorted(card_path.parent.name for card_path in BUNDLED_DIRECTORY.glob(f"*/{CARD_FILENAME}"))


def find_model(name: str, *, root: str = ".") -> Path:
    """Return the directory of the model `name`, which is a bundled model's name or a path relative to `root`."""
    model_directory = BUNDLED_DIRECTORY / name if name in list_bundled_models() else Path(root, name).absolute()
    # The results directory of a single training run.
    if len(card_paths := list(model_directory.glob(f"models/*/{CARD_FILENAME}"))) == 1:
        model_directory = card_paths[0].parent
    if not (model_directory / CARD_FILENAME).is_file():
        raise InputError(
            f"{name!r} is neither a bundled model ({', '.join(list_bundled_models())}) nor a model's folder."
        )
    return model_directory


def read_card(model_directory: Path) -> ModelCard:
    """Read the card in `model_directory`, of the current format or an earlier one."""
    try:
        content = read_json(model_directory / CARD_FILENAME, max_version=CARD_VERSION)
        return ModelCard.model_validate(upgrade_card(content))
    except InputError:
        raise
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"{model_directory / CARD_FILENAME} is not a model's card: {str(error).splitlines()[0]}"
        ) from None


def write_card(model_directory: Path, card: ModelCard) -> None:
    """Write `card` to `model_directory`."""
    write_json(model_directory / CARD_FILENAME, card.model_dump(mode="json"), version=CARD_VERSION)


def verify_model_file(model_directory: Path, card: ModelCard, filename: str) -> Path:
    """Return the path of `filename` in `model_directory`; raise `InputError` unless it has the hash in `card`."""
    path = model_directory / filename
    if not path.is_file() or compute_file_hash(path) != card.hashes[filename]:
        raise InputError(f"{path} is missing, or is not the file that its card describes: copy the model again.")
    return path


def compute_model_hash(model_directory: Path) -> str:
    """Return a digest of the card, the weights, the anchors and the ONNX graph in `model_directory`."""
    paths = [
        model_directory / filename for filename in (CARD_FILENAME, WEIGHTS_FILENAME, ANCHORS_FILENAME, ONNX_FILENAME)
    ]
    return compute_digest([compute_file_hash(path) for path in paths if path.is_file()])
