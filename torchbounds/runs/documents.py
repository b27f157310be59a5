"""The JSON in a run folder, as typed documents that are checked when written and when read.

Every release's files must keep opening. So a field that is added needs a default, and keys that
are not declared are kept as they are.
"""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, StrictBool, StrictInt, ValidationError
from pydantic import model_validator as validator

from torchbounds.io import atomic
from torchbounds.likelihoods import LIKELIHOODS


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, list) and len(shapes := set(map(_shape, value))) == 1:
        return (len(value), *shapes.pop())
    if type(value) in (int, float) and math.isfinite(value):
        return ()
    raise ValueError("it should be a finite number, or a rectangular array of them")


def _array(value: Any) -> Any:
    _shape(value)
    return value


def _likelihood(name: str) -> str:
    if name not in LIKELIHOODS:
        raise ValueError(f"it should be one of {', '.join(LIKELIHOODS)}")
    return name


Float = Annotated[float, Field(strict=True)]
Number = Annotated[Float, Field(allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
Count = Annotated[StrictInt, Field(gt=0)]
Pair = Annotated[list[Number], Field(min_length=2, max_length=2)]
Array = Annotated[Any, AfterValidator(_array)]
Digests = dict[str, str]  # the SHA-256 of each file that belongs with a document, by its name


class Document(BaseModel, extra="allow", defer_build=True):
    @classmethod
    def read(cls, path: Path) -> Self:
        """The file's content, or a ValueError that names the file and the field at fault."""
        return cls.parse(atomic.read_json(path), path)

    @classmethod
    def parse(cls, content: Any, path: Path) -> Self:
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise ValueError(f"{path} is damaged: {_in_words(error.errors()[0])}") from None

    def plain(self) -> dict[str, Any]:
        """As dictionaries and lists, with only the keys that it was given."""
        return self.model_dump(exclude_unset=True)

    def write(self, path: Path) -> None:
        atomic.write_json(path, self.plain())

    def _require(self, *names: str) -> None:
        """For fields that only some kinds of this document need."""
        for name in names:
            if name not in self.model_fields_set or getattr(self, name) is None:
                raise ValueError(f"it lacks the key {name!r}")


def _in_words(fault: Any) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])
    field, value = "".join(steps).lstrip("."), fault["input"]
    if fault["type"] == "missing":
        return f"it lacks the key {field!r}"
    reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if fault["type"] == "model_type":
        reason = "it should be a JSON object"
    elif fault["type"] == "value_error" and isinstance(value, dict):
        return f"in {field}, {reason}" if field else reason
    return f"{field or 'it'} cannot be {value!r:.60}; {reason}"


class Settings(Document):
    """`settings.json`: all that must be unchanged for a run to resume. Few keys are read back."""

    command: str
    method: str | None = None
    inputs: str | None = None  # the digest of the design's inputs
    draws: str = "cpu"  # the kind of device that drew a `Sampler`'s rows
    objective: str = "mean"
    weights: str | None = None  # the digest of the rows' weights
    priors: list[str] = []
    grid: dict[str, list[Number]] = {}
    tail: Number | None = None
    exchangeable: StrictBool = False

    @validator(mode="after")
    def _suits_its_command(self) -> Self:
        needed = {"tune": ["objective"], "rank": ["priors"], "evaluate": ["grid", "tail"]}
        self._require(*needed.get(self.command, []))
        return self


# prior.json


class PriorValues(Document):
    family: str
    parameters: dict[str, Any]
    files: dict[str, str] = {}  # the files of the parameters that are too large for JSON
    sha256: Digests | None = None


class Assumptions(Document):
    """A fitted prior has only a likelihood, and one that was written by hand may have nothing."""

    likelihood: Annotated[str, AfterValidator(_likelihood)] | None = None
    design: Literal["ball", "standardized", "inputs"] | None = None
    method: Literal["closed", "exact", "tight"] | None = None
    horizon: Array | None = None
    radius: Array | None = None
    noise: Array | None = None
    curvature: Array | None = None

    @validator(mode="after")
    def _is_complete(self) -> Self:
        if self.model_fields_set:
            self._require("likelihood")
        if {"design", "horizon"} & self.model_fields_set:
            own = {"linear": ["noise"], "smooth": ["curvature"]}.get(self.likelihood or "", [])
            self._require("design", "method", "horizon", *own)
        return self


class FormulaEntry(Document):
    text: str
    standard_error: str | None = None
    weights: str | None = None
    groups: list[list[str]]
    scalings: dict[str, Pair]  # the centre and the spread of each scale(…)


class Standardization(Document):
    center: list[Number]
    scale: list[Positive]
    target_center: Number
    target_scale: Positive


class StandardizedPrior(Document):
    """Only the families that `fit` searches in whitened coordinates have `loc` and `factors`."""

    family: str
    noise: Positive
    loc: Array | None = None
    factors: Array | None = None
    df: Annotated[Number, Field(gt=2)] | None = None


class FitEntry(Document):
    features: list[str]
    task: list[str]
    target: str | None
    classes: list[str] | None
    categories: dict[str, list[str] | None]
    covariates: list[str] = []
    correlated: StrictBool | None = None
    weight_scale: Positive = 1.0
    formula: FormulaEntry | None = None
    noise: Number | None = None
    noise_spread: Number
    fallback: Annotated[Number, Field(ge=0, lt=1)]
    units: Literal["table", "standardized"]
    standardization: Standardization
    standardized_prior: StandardizedPrior


class HeadsEntry(Document):
    task: list[str]
    target: str
    features: list[str]


class PriorFile(PriorValues):
    format: StrictInt
    assumptions: Assumptions
    converged: StrictBool | None = None
    row_shape: list[Count] | None = None
    fit: FitEntry | None = None
    heads: HeadsEntry | None = None


class BaseTensorEntry(Document):
    names: Annotated[list[str], Field(min_length=1)]
    shape: list[Count]
    sample: list[Number]
    scale: Annotated[Number, Field(ge=0)]


class NetworkFile(Document):
    """The `prior.json` of a `NetworkPrior`."""

    format: Literal[1]
    family: str
    rank: Annotated[StrictInt, Field(ge=0)]
    checksum: StrictInt  # of the vectors beside it
    moving: Annotated[list[BaseTensorEntry], Field(min_length=1)]
    fixed: list[BaseTensorEntry]


# result.json, of each kind of job


class SearchResult(Document):
    rows: Count
    converged: StrictBool
    message: str
    warnings: list[str]
    history: list[Float] = []  # the objective at each step


class Histogram(Document):
    edges: list[Number]
    counts: list[Number]
    zeros: Number
    total: Number


class Curve(Document):
    points: list[Pair]
    tuned: StrictInt  # which of the points has the tuned value
    entries: StrictInt


class TuneResult(SearchResult):
    prior: PriorValues
    objective: Number
    initial: Number
    boundary: list[str]
    steps: StrictInt
    guessing: Number | None = None
    beats_guessing: StrictBool | None = None
    weights: Histogram | None = None
    curves: dict[str, Curve] = {}
    curves_use_a_sample: StrictBool = False


class Contender(Document):
    """One of several priors, with its loss above the reference's."""

    name: str
    difference: Number
    standard_error: Number | None


class RankedPrior(TuneResult, Contender):
    held_out: Float


class RankResult(TuneResult):
    held_out_rows: Count
    ranking: list[RankedPrior]


class TensorResult(Document):
    weights: Count
    scale: Positive
    explained: Number


class NetworkResult(SearchResult):
    objective: Number
    initial: Number
    weight_decay: Number
    steps: StrictInt
    explained: Number
    shrinkage: Number
    rank: StrictInt
    verdict: str
    checkpoints: list[str]
    skipped: list[tuple[str, str]]
    tensors: Annotated[dict[str, TensorResult], Field(min_length=1)]


class WorstRow(Document):
    row: StrictInt
    bound: Number


class EvaluateResult(Document):
    rows: Count
    mean: Number
    max: Number
    quantiles: dict[float, Number]
    cvar: Number
    worst: list[WorstRow]
    tail: Number


class BestSetting(Document):
    parameters: dict[str, Any]
    mean: Number


class GridResult(Document):
    rows: Count
    mean: Array
    max: Array
    best: BestSetting
    best_by_horizon: list[BestSetting] = []
    grid: dict[str, list[Number]]

    @validator(mode="after")
    def _has_the_shape_of_its_grid(self) -> Self:
        shape = tuple(map(len, self.grid.values()))
        if not _shape(self.mean) == _shape(self.max) == shape:
            raise ValueError(f"mean and max should have the grid's shape, {shape}")
        return self


class Coefficient(Document):
    estimate: Number
    standard_error: Number | None


class Spread(Document):
    estimate: Number | None
    low: Number | None
    high: Number | None


class Intervals(Document):
    low: list[Number]
    median: list[Number]
    high: list[Number]


class TaskIntervals(Document):
    names: list[str]
    departures: StrictBool = False  # whether the shared effects have been taken off
    weights: dict[str, Intervals]


class CalibrationBin(Document):
    predicted: Number
    observed: Number


class Coverage(Document):
    level: Number
    covered: Number


class Calibration(Document):
    rows: StrictInt
    bins: list[CalibrationBin]
    coverage: list[Coverage]


class FitResult(SearchResult):
    log_loss: Number
    tasks: Count
    covariance_model: str
    choices: list[str]
    loc: Array | None = None
    level_covariances: dict[str, list[list[Number | None]]] = {}  # None is infinite
    task_weights: list[Array] = []
    coefficients: dict[str, Coefficient] | None = None
    spreads: dict[str, dict[str, Spread]] | None = None
    task_intervals: TaskIntervals | None = None
    calibration: Calibration | None = None
    sha256: Digests | None = None


class HeadsResult(FitResult):
    temperature: Positive


Result = TuneResult | NetworkResult | EvaluateResult | GridResult | FitResult


def read_result(path: Path, settings: Settings | None) -> Result:
    """A `result.json`. Where its settings were not kept, its own keys tell its kind."""
    content = atomic.read_json(path)
    kinds: dict[str, type[Result]]
    if settings is None:
        kinds = {"ranking": RankResult, "explained": NetworkResult, "objective": TuneResult}
        kinds |= {"temperature": HeadsResult, "log_loss": FitResult, "best": GridResult}
        kind = next((kinds[key] for key in kinds if key in content), EvaluateResult)
    else:
        kinds = {"tune": TuneResult, "rank": RankResult, "tune-network": NetworkResult}
        kinds["fit"] = HeadsResult if settings.exchangeable else FitResult
        kind = kinds.get(settings.command, GridResult if settings.grid else EvaluateResult)
    return kind.parse(content, path)


# The other files


class ChoiceFile(Document):
    """`choice.json`: the model that validation chose, kept for a fit that resumes."""

    covariance: Literal["scalar", "diagonal", "full"]
    noise: Literal["pooled", "per-task"] | None
    reasons: list[str]
    shrunk: StrictBool = False


class PastTasks(Document):
    names: list[str]


class ComparedPrior(Contender):
    log_loss: Number
    accuracy: Number | None = None  # only for few-shot heads


class Comparison(Document):
    verdict: str
    results: Annotated[list[ComparedPrior], Field(min_length=1)]
    assumptions: dict[str, Any] | None = None


class AuditCurve(Document):
    horizon: list[Number]
    regret: list[Float]
    bound: list[Float]


class Audit(Document):
    summary: str
    violations: StrictInt
    curve: AuditCurve


class SearchProgress(Document):
    """In a search's checkpoint: each point's digest, the objective there, and its parts."""

    evaluations: list[tuple[str, Float, dict[str, Any]]]


class PassProgress(Document):
    """In the checkpoint of `nn.tune`: how much of the first pass is done."""

    stages: Count
    stamps: list[StrictInt] | None  # of the files, if all that it read is in files


class EvaluateProgress(Document):
    """In the checkpoint of `evaluate`."""

    done: StrictInt  # how many rows have been bounded
    checksum: StrictInt  # of those rows
    sealed: StrictBool  # whether the output files are complete
    stamps: list[StrictInt]  # when each input file was last changed
    job: str = ""  # the mark in this job's partial output files
    replaceable: list[list[StrictInt]] = []
    crcs: list[StrictInt] | None = None  # of the partial output files
    digests: list[str | None] = []  # of the complete ones
