"""The public names, all reached as `taskzoo.NAME`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from taskzoo.adopting import Adoption
from taskzoo.agreement import Measure, plain
from taskzoo.bundle import Bundle
from taskzoo.data import TEXT, Column, Data, Record, Shape
from taskzoo.decoder import Decoder, Feed, HostLogits, Logits
from taskzoo.distillation import Distillation, distilling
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
from taskzoo.fitting.holdout import keeps, whole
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
from taskzoo.train_request import HeadTrainOptions, TrainOptions, TrainRequest
from taskzoo.usage import TruncationWarning, Usage, counting
from taskzoo.wire import Wire, WireRequest
from taskzoo.zoo import ZooModel

if TYPE_CHECKING:
    from taskzoo.exporting import export
    from taskzoo.fitting.tokenizer import TrainedTokenizer, train_tokenizer
    from taskzoo.pushing import push
    from taskzoo.shrinking import ShrinkError, Shrunk, shrink
    from taskzoo.training import Checkpoint, train

# The workflows are imported on first use, so that they add nothing to the start-up of a bundle.
_LATER = {
    "taskzoo.exporting": ("export",),
    "taskzoo.fitting.tokenizer": ("TrainedTokenizer", "train_tokenizer"),
    "taskzoo.pushing": ("push",),
    "taskzoo.shrinking": ("ShrinkError", "Shrunk", "shrink"),
    "taskzoo.training": ("Checkpoint", "train"),
}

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
    "Distillation",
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
    "ShrinkError",
    "Shrunk",
    "Source",
    "Target",
    "TargetRequest",
    "Task",
    "TaskzooError",
    "TextEncoder",
    "TrainOptions",
    "TrainRequest",
    "TrainedTokenizer",
    "TruncationWarning",
    "Usage",
    "Wire",
    "WireRequest",
    "ZooModel",
    "assemble",
    "calibration_texts",
    "check_text",
    "counting",
    "distilling",
    "equal_length_batches",
    "evaluate",
    "export",
    "gate_texts",
    "hookimpl",
    "keeps",
    "length_limit",
    "load",
    "needs_extra",
    "option",
    "plain",
    "push",
    "shrink",
    "softmax",
    "train",
    "train_tokenizer",
    "trust_remote_code",
    "verify",
    "whole",
    "windows",
]


def __getattr__(name: str) -> Any:
    for module, names in _LATER.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'taskzoo' has no attribute '{name}'")
