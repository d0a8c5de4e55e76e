"""The shrink workflow: plan, recover, write, judge, and publish only what passes."""

import json
import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from taskzoo import Data, Export, ExportRequest, InputError, ModelError, Source, needs_extra
from taskzoo.bench.machine import describe_machine
from taskzoo.lineage import REPORT, distillation_of, origin_of
from taskzoo.shrinking import ShrinkError, ShrinkRequest, Shrunk

with needs_extra("export", "Shrinking"):
    import torch

    from taskzoo.fitting.unfinished import RESULT, check_data, check_destination, fingerprint, folder_digest, unfinished
    from taskzoo.pretrained import set_up_torch
    from taskzoo_export.shrink.anatomy import Anatomy
    from taskzoo_export.shrink.checkpoint import Rewriter
    from taskzoo_export.shrink.feeding import Feed, batches
    from taskzoo_export.shrink.judging import Judge, judging_seconds, model_of, model_on
    from taskzoo_export.shrink.losses import LOSSES
    from taskzoo_export.shrink.planning import Work, make_plan, saved_plan
    from taskzoo_export.shrink.recovery import recover
    from taskzoo_export.shrink.report import advice, write_documents
    from taskzoo_export.shrink.store import Store
    from taskzoo_export.shrink.texts import Texts, read_texts
    from taskzoo_export.shrink.timing import Clock

log = logging.getLogger("taskzoo")

_BATCH_TOKENS = {"cpu": 384, "cuda": 4096}
_METHOD = 2
"""Raise this when what an unfinished run stores changes."""


def shrink(request: ShrinkRequest) -> Shrunk:
    _check_places(request)
    texts = read_texts(request)
    set_up_torch(request.device, request.threads)
    identity = _identity(request)
    with unfinished(request.output, identity, resume=request.resume, overwrite=request.overwrite) as folder:
        with torch.random.fork_rng(), torch.enable_grad():
            torch.manual_seed(request.seed)
            report = _run(request, texts, folder)
        if not report["passed"]:
            message = (
                f"{report['verdict']} Nothing was published. {advice(report)} The attempt is in {folder / RESULT}."
            )
            raise ShrinkError(message, Shrunk(folder / RESULT, report))
    return Shrunk(request.output, report)


def _run(request: ShrinkRequest, texts: Texts, folder: Path) -> dict[str, Any]:
    log.info("Loading %s", request.source.name)
    described = _describe(request, request.source)
    original = model_of(request, described, described.network)
    for inputs in (texts.training, texts.validation, texts.held_out, texts.other):
        for item in inputs:
            try:
                original.pipeline.check(item)
            except InputError as error:
                raise InputError(f"The input {item!r:.80}: {error}") from None
    distillation = distillation_of(original)
    anatomy = Anatomy(described.network, distillation.every_head)
    rewriter = Rewriter(request.source, anatomy)
    work = Work(request, anatomy, LOSSES[distillation.output], Store(folder, request.device), Clock(request.device))
    judge, batch_tokens = Judge(work, described, texts), _BATCH_TOKENS[request.device]

    def feeds(inputs: list[Any]) -> Iterator[Feed]:
        return batches(described.network, partial(model_on, request, described), inputs, batch_tokens, request.seed)

    plan = saved_plan(work) or make_plan(work, feeds(texts.training), feeds(texts.validation))
    judge.remember()
    until = work.seconds - judging_seconds(work, plan)
    student, recovery = recover(work, plan, feeds(texts.training), until, batch_tokens)
    result = folder / RESULT
    size_bytes = rewriter.write(result, student, distillation.files)
    reopened = _describe(
        request, Source(request.output.name, result, trust_remote_code=request.source.trust_remote_code)
    )
    if json.dumps(reopened.settings, sort_keys=True) != json.dumps(described.settings, sort_keys=True):
        raise ModelError(
            f"The shrunk checkpoint opens with other settings than {request.source.name}, and so answers otherwise. "
            f"The task '{request.found.plugin.name}' must write what it knows by name alone, with Distillation.files."
        )
    judged = judge.report(plan, reopened, feeds(texts.held_out))
    shapes = {"before": plan.costs.original, "after": plan.shape}
    report = {
        "task": request.found.plugin.name,
        "source": request.source.name,
        "origin": origin_of(request.source, request.output if judged["passed"] else result),
        **judged,
        "caution": distillation.caution,
        "size": {
            "layers": {side: len(shape.layers) for side, shape in shapes.items()},
            "heads": {side: sum(shape.heads) for side, shape in shapes.items()},
            "units": {side: sum(shape.widths) for side, shape in shapes.items()},
            "parameters": {side: anatomy.parameters_of(shape) for side, shape in shapes.items()},
            "bytes": {"before": rewriter.original_bytes, "after": size_bytes},
        },
        "tried": plan.tried,
        "recovery": recovery,
        "minutes": {"allowed": request.minutes, "used": work.clock() / 60},
        "device": request.device,
        "machine": describe_machine(request.threads),
    }
    report = json.loads(json.dumps(report, default=float), parse_constant=lambda _: None)
    (result / REPORT).write_text(json.dumps(report, indent=2), "utf-8")
    write_documents(result, report, request.source)
    return dict(report)


def _describe(request: ShrinkRequest, source: Source) -> Export:
    described: Export = request.found.plugin.call("export", ExportRequest(source, request.max_length))
    network = described.network
    if network.causal:
        raise ModelError(f"{source.name} is a decoder, and only encoders can be shrunk. Export it in int8 instead.")
    for module in (network.backbone, network.head):
        module.eval().requires_grad_(False).to(request.device)
    return described


def _check_places(request: ShrinkRequest) -> None:
    check_destination(request.output, request.overwrite)
    for data in (request.data, request.eval_data, request.other_data):
        if data is not None:
            check_data(data, request.output)
    if request.source.folder.resolve().is_relative_to(request.output.resolve()):
        raise InputError(f"{request.output} holds the original, which the result is compared with. Choose another -o.")


def _identity(request: ShrinkRequest) -> dict[str, Any]:
    """What a run must share with the one that it resumes. More time and other limits are allowed."""

    def short(data: Data | None) -> str | None:
        return None if data is None else fingerprint(data)[:12]

    source = request.source
    return {
        "model": source.revision or folder_digest(source.folder)[:12],
        "task": request.found.plugin.name,
        "method": _METHOD,
        **{name: short(getattr(request, name)) for name in ("data", "eval_data", "other_data")},
        **{name: getattr(request, name) for name in ("speedup", "layers", "width", "seed", "max_length", "device")},
    }
