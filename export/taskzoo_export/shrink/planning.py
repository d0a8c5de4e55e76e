"""Chooses the shape: a few that are fast enough are cut and repaired, and the one nearest to the original wins."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass
from itertools import chain
from typing import Any

from taskzoo import InputError
from taskzoo.shrinking import ShrinkRequest
from taskzoo_export.shrink.anatomy import Anatomy, Shape
from taskzoo_export.shrink.feeding import Feed, take
from taskzoo_export.shrink.lessons import Lesson, teach
from taskzoo_export.shrink.losses import Loss
from taskzoo_export.shrink.repair import repaired
from taskzoo_export.shrink.store import Store
from taskzoo_export.shrink.student import Student
from taskzoo_export.shrink.survey import Ranking, Skipping, survey
from taskzoo_export.shrink.timing import Clock, Costs

log = logging.getLogger("taskzoo")

# Sizes of samples, as the share of the time that one pass of the original over them takes, and the most tokens.
_TIMING, _VALIDATION, _SURVEY, _SKIPPING = (0.002, 4096), (0.008, 12_000), (0.027, 24_000), (0.004, 6000)
_STEPS_FOR = ((3, 20), (1, 0))
"""Milder shapes on the curve, and the minutes from which there are so many."""


@dataclass(frozen=True)
class Work:
    """What each stage of one run needs."""

    request: ShrinkRequest
    anatomy: Anatomy
    loss: Loss
    store: Store
    clock: Clock

    @property
    def seconds(self) -> float:
        return self.request.minutes * 60


@dataclass(frozen=True)
class Plan:
    costs: Costs
    ranking: Ranking
    curve: list[Shape]
    """From the mildest to the chosen one. The store has each, repaired on the survey's sample, as `curve-N`."""
    tried: list[dict[str, Any]]
    seconds: float

    @property
    def shape(self) -> Shape:
        return self.curve[-1]

    def student(self, work: Work, shape: Shape, weights: Any) -> Student:
        student = Student(work.anatomy, self.ranking, work.loss, shape, work.anatomy.blank(shape))
        student.layers.load_state_dict(weights)
        return student


def saved_plan(work: Work) -> Plan | None:
    if (saved := work.store.load("plan")) is None:
        return None
    costs, ranking, curve, *rest = saved
    on_device = Ranking(*(each.to(work.request.device) for each in ranking))
    return Plan(Costs(*costs), on_device, [Shape(*each) for each in curve], *rest)


def make_plan(work: Work, feeds: Iterator[Feed], validation_feeds: Iterator[Feed]) -> Plan:
    """Also stores the lessons `validation`, and `lessons-0` for the batches that it took from `feeds`."""
    anatomy, store, start = work.anatomy, work.store, work.clock()
    log.info("Timing")
    first = take(feeds, 1)
    teach(anatomy, first[0], [])
    token_s = (work.clock() - start) / first[0][0].numel()

    def tokens(size: tuple[float, int]) -> float:
        return min(size[0] * work.seconds / max(token_s, 1e-9), size[1])

    first += take(feeds, tokens(_TIMING))
    costs = Costs.measure(anatomy, first, work.clock)
    token_s, sizes = costs.whole, _sizes(work.request, costs)
    log.info("Ranking layers and feed-forward units")
    ranking, lessons = survey(anatomy, take(chain(first, feeds), tokens(_SURVEY), len(first)), work.loss)
    validation = [teach(anatomy, each, range(anatomy.depth)) for each in take(validation_feeds, tokens(_VALIDATION))]
    few = len(take((each.feed for each in lessons), tokens(_SKIPPING), 2))
    skipping = Skipping(anatomy, ranking, lessons[:few], work.loss)

    def cut(depth: int, width: int) -> Student:
        shape = Shape(skipping.best_layers(depth), width)
        return Student(anatomy, ranking, work.loss, shape, repaired(anatomy, ranking, shape, lessons))

    tried: list[dict[str, Any]] = []
    for size in sizes:
        student = cut(*size)
        error = float(student.mean_errors(validation)[-1])
        log.info("  %s: about %.2fx, error %.4g", student.shape, costs.speedup(*size), error)
        if all(error < each["error"] for each in tried):
            best = student
        tried.append({**asdict(student.shape), "speedup": costs.speedup(*size), "error": error})
    log.info("Chose %s", best.shape)
    curve = []
    for number, student in enumerate(chain((cut(*size) for size in _milder(work, best.shape)), [best])):
        store.save(f"curve-{number}", student.layers.state_dict())
        curve.append(student.shape)
    for name, whole in (("validation", validation), ("lessons-0", lessons)):
        kept = [Lesson(x.feed, {end: x.sums[end] for end in best.shape.ends(anatomy.depth)}) for x in whole]
        store.save_lessons(name, kept)
    plan = Plan(costs, ranking, curve, tried, work.clock())
    store.save("plan", astuple(plan))
    return plan


def _sizes(request: ShrinkRequest, costs: Costs) -> list[tuple[int, int]]:
    if request.speedup is not None:
        return costs.sizes(request.speedup)
    depth, width = request.layers or costs.depth, request.width or costs.width
    if depth > costs.depth or width > costs.width or (depth, width) == (costs.depth, costs.width):
        raise InputError(
            f"{request.source.name} has {costs.depth} layers of width {costs.width}, and {depth} of width {width} is "
            "no smaller part of it. Lower --layers or --width."
        )
    return [(depth, width)]


def _milder(work: Work, shape: Shape) -> list[tuple[int, int]]:
    """Sizes evenly spaced between the original's and a shape's."""
    count = next(count for count, minutes in _STEPS_FOR if work.request.minutes >= minutes)
    whole, least = (work.anatomy.depth, work.anatomy.width), (len(shape.layers), shape.width)
    shares = [step / (count + 1) for step in range(1, count + 1)]
    sizes = [
        (round(whole[0] - share * (whole[0] - least[0])), whole[1] - int(share * (whole[1] - least[1])) // 8 * 8)
        for share in shares
    ]
    return [size for size in dict.fromkeys(sizes) if size not in (whole, least)]
