"""The public names, all reached as `taskzoo.NAME`."""

from taskzoo.adopting import Adoption
from taskzoo.agreement import Measure, plain
from taskzoo.bundle import Bundle
from taskzoo.data import TEXT, Column, Data, Record, Shape
from taskzoo.decoder import Decoder, Feed, HostLogits, Logits
from taskzoo.engine import Candidate, DeviceError, Engine, EngineRequest, Target, TargetRequest
from taskzoo.errors import (
    BundleError,
    DataError,
    GateError,
    InputError,
    MissingExtraError,
    ModelError,
    OutputError,
    PluginError,
    TaskzooError,
    needs_extra,
)
from taskzoo.evaluating import evaluate
from taskzoo.exporting import export
from taskzoo.head_options import HeadTrainOptions
from taskzoo.hooks import API_VERSION, hookimpl
from taskzoo.metrics import softmax
from taskzoo.model import Model, length_limit, load
from taskzoo.options import option
from taskzoo.probes import verify
from taskzoo.rows import Axis, Batch, Floats, Ints, Rows, assemble, equal_length_batches
from taskzoo.samples import calibration_texts, gate_texts
from taskzoo.scheduler import Job, Scheduler
from taskzoo.source import Source, trust_remote_code
from taskzoo.task import (
    EvaluateRequest,
    Export,
    ExportRequest,
    Fit,
    Network,
    Pipeline,
    PipelineRequest,
    Predictor,
    Reference,
    Samples,
    Scores,
    Task,
)
from taskzoo.text import TextEncoder, check_text, windows
from taskzoo.train_request import TrainOptions, TrainRequest
from taskzoo.training import Checkpoint, train
from taskzoo.usage import TruncationWarning, Usage, counting
from taskzoo.wire import Wire, WireRequest
from taskzoo.zoo import ZooModel

__all__ = [
    "API_VERSION",
    "TEXT",
    "Adoption",
    "Axis",
    "Batch",
    "Bundle",
    "BundleError",
    "Candidate",
    "Checkpoint",
    "Column",
    "Data",
    "DataError",
    "Decoder",
    "DeviceError",
    "Engine",
    "EngineRequest",
    "EvaluateRequest",
    "Export",
    "ExportRequest",
    "Feed",
    "Fit",
    "Floats",
    "GateError",
    "HeadTrainOptions",
    "HostLogits",
    "InputError",
    "Ints",
    "Job",
    "Logits",
    "Measure",
    "MissingExtraError",
    "Model",
    "ModelError",
    "Network",
    "OutputError",
    "Pipeline",
    "PipelineRequest",
    "PluginError",
    "Predictor",
    "Record",
    "Reference",
    "Rows",
    "Samples",
    "Scheduler",
    "Scores",
    "Shape",
    "Source",
    "Target",
    "TargetRequest",
    "Task",
    "TaskzooError",
    "TextEncoder",
    "TrainOptions",
    "TrainRequest",
    "TruncationWarning",
    "Usage",
    "Wire",
    "WireRequest",
    "ZooModel",
    "assemble",
    "calibration_texts",
    "check_text",
    "counting",
    "equal_length_batches",
    "evaluate",
    "export",
    "gate_texts",
    "hookimpl",
    "length_limit",
    "load",
    "needs_extra",
    "option",
    "plain",
    "softmax",
    "train",
    "trust_remote_code",
    "verify",
    "windows",
]
