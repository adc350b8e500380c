"""Settings of the training rules. `config/README.md` explains each."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from countihc.config.base import ConfigSection
from countihc.config.scoring import StainPattern

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")]
Fraction = Annotated[float, Field(ge=0, le=1)]
SIMULATED_LABEL_SETS = {
    "simulated": "nuclear",
    "simulated-membrane": "membrane",
}  # Label sets, and their stain patterns.


class LabelSet(ConfigSection):
    """A `labels.csv`, or `simulated`: its sampling weight, its annotation type, and its credit in the model card."""

    path: str
    weight: NonNegativeFloat = 1
    marks: Literal["tumour", "all", "detection"] = "tumour"
    he: bool = False
    own_cases: bool = False
    credit: str = ""
    terms: str = ""


PATH_SHORTHAND = BeforeValidator(lambda value: {"path": value} if isinstance(value, str) else value)
LabelSets = list[Annotated[LabelSet, PATH_SHORTHAND]]


class Student(ConfigSection):
    """The network: a backbone, a decoder, a head and the tumour branch."""

    backbone: str = "resnet18.a1_in1k"
    options: dict[str, Any] = {"layers": [1, 1, 2, 1]}
    pretrained: bool = True
    mpp: PositiveFloat = 1.0
    block_px: Literal[4, 8, 16] = 4
    width: PositiveInt = 32
    window_px: int | None = Field(None, ge=96, multiple_of=32)
    head: Literal["anchors", "learned", "regression"] = "anchors"
    logit_scale: PositiveFloat = 50
    tumour_width: PositiveInt = 64

    @model_validator(mode="before")
    @classmethod
    def _reset_backbone_options(cls, values: Any) -> Any:
        """Discard the default `options` if `values` names a backbone, since they apply only to the default one."""
        return {"options": {}, **values} if isinstance(values, dict) and "backbone" in values else values


class Anchors(ConfigSection):
    """The prompts, and the open_clip model that encodes them."""

    prompts: Literal["text", "rank"] = "text"
    encoder: str = "ViT-L-14-quickgelu"
    pretrained: str | None = "openai"
    top_count: int = Field(4, ge=1, le=9)


class Sampling(ConfigSection):
    """The nested crop groups that the teachers embed."""

    images: list[str] = []
    labels: list[str] | None = None
    groups: NonNegativeInt = 1024
    probe_groups: PositiveInt = 256
    val_groups: PositiveInt = 128
    field_um: PositiveFloat = 160
    crops: int = Field(4, ge=2, le=8)
    shard_groups: PositiveInt = 64
    seed: NonNegativeInt = 0


class Schedule(ConfigSection):
    """AdamW with a warm-up and a cosine decay."""

    steps: PositiveInt = 1000
    batch: PositiveInt = 8
    learning_rate: PositiveFloat = 2e-3
    weight_decay: NonNegativeFloat = 0.05
    save_every_s: NonNegativeFloat = 60


class Ranking(ConfigSection):
    """Rank-aware teacher selection."""

    margin: NonNegativeFloat = 0.2
    per: Literal["sample", "batch"] = "sample"


class Agglomeration(Schedule):
    """Stage 1."""

    strategy: Literal["rats", "equal", "tdrop", "none"] = "rats"
    only: str | None = None
    input_px: PositiveInt = 128


class LossWeights(ConfigSection):
    """The weight of each term of stage 2's loss."""

    poisson: NonNegativeFloat = 1
    centres: NonNegativeFloat = 1
    tumour: NonNegativeFloat = 3
    consistency: NonNegativeFloat = 2
    imitation: NonNegativeFloat = 8
    hints: NonNegativeFloat = 10
    bins: NonNegativeFloat = 0.05
    count: NonNegativeFloat = 0.1
    transport: NonNegativeFloat = 0
    variation: NonNegativeFloat = 0
    exclusivity: NonNegativeFloat = 1
    blur_um: PositiveFloat = 1.8
    sinkhorn_steps: PositiveInt = 100


class Augmentation(ConfigSection):
    """The range of scale augmentation, and the probability of each other augmentation."""

    scale: float = Field(1.27, ge=1, le=2)
    at_cells: Fraction = 0.5
    decoys: Fraction = 0.12
    keep_he: Fraction = 0.35
    destain: Fraction = 0.1
    paint: Fraction = 0.4
    overstain: Fraction = 0.25
    cytoplasm: Fraction = 0.08
    fade: Fraction = 0.25
    dirt: Fraction = 0.15
    glass: Fraction = 0.25
    restain: Fraction = 0.8
    regrade: Fraction = 0.5
    membrane: bool = False


class Finetuning(Schedule):
    """Stage 2."""

    steps: PositiveInt = 6000
    batch: PositiveInt = 12
    frozen: bool = False
    crop_px: int = Field(128, ge=64, multiple_of=16)
    losses: LossWeights = LossWeights()
    augment: Augmentation = Augmentation()


class Teacher(ConfigSection):
    """A timm or open_clip model. It is frozen, unless a timm model is first trained to count with `finetune`."""

    library: Literal["timm", "open_clip"] = "timm"
    model: str
    pretrained: bool | str = True
    options: dict[str, Any] = {}
    input_px: PositiveInt = 224
    mean: tuple[float, float, float] | None = None
    std: tuple[float, float, float] | None = None
    terms: str = ""
    finetune: Finetuning | None = None

    @model_validator(mode="after")
    def _validate_finetune(self) -> Self:
        if self.finetune and self.library != "timm":
            raise ValueError("only a timm teacher can be fine-tuned")
        return self


class Recipe(ConfigSection):
    """All the settings that determine one trained model."""

    name: Name = "model"
    marker: str | None = None
    pattern: StainPattern | None = None
    labels: LabelSets = []
    start_from: str | None = None
    imitate: str | None = None
    seed: NonNegativeInt = 0
    fold: tuple[NonNegativeInt, PositiveInt] | None = None
    student: Student = Student()
    anchors: Anchors = Anchors()
    teachers: dict[Name, Teacher] = {}
    sample: Sampling = Sampling()
    probe: Schedule = Schedule(steps=400, batch=16)
    rank: Ranking = Ranking()
    agglomerate: Agglomeration = Agglomeration()
    finetune: Finetuning = Finetuning()
    detection_threshold: PositiveFloat = 0.2
    tumour_threshold: Fraction = 0.5
    int8: bool = True
    limits: list[str] = []

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.agglomerate.only not in (None, *self.teachers):
            raise ValueError(f"agglomerate.only is {self.agglomerate.only!r}, which is not one of the teachers")
        if self.start_from and self.teachers:
            raise ValueError("a model starts either from another model or from teachers, not from both")
        losses = self.finetune.losses
        if not (losses.bins or losses.count or losses.transport or losses.variation or losses.poisson):
            raise ValueError("every loss on the counts has the weight 0, so nothing teaches them")
        return self


class Comparison(ConfigSection):
    """Variants of the recipe, each trained with each seed, and the folds of a cross-validation."""

    shared: dict[str, Any] = {}
    variants: dict[Name, dict[str, Any]] = {}
    sets: list[str] = []
    seeds: list[NonNegativeInt] = [0, 1]
    folds: int = Field(4, ge=2)


class Evaluation(ConfigSection):
    """A model's validation on labelled images."""

    labels: list[str] = []
    split: str | None = None
    by: list[str] = []
