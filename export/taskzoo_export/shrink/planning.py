"""Chooses the shape: a few that are fast enough are cut and repaired, and the one nearest to the original wins."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass
from itertools import chain
from typing import Any

from taskzoo import InputError
from taskzoo.progress import duration
from taskzoo.shrinking import ShrinkRequest
from taskzoo_export.shrink.anatomy import Anatomy
from taskzoo_export.shrink.effects import Effects
from taskzoo_export.shrink.feeding import Feed, take
from taskzoo_export.shrink.lessons import Lesson, teach
from taskzoo_export.shrink.losses import Loss
from taskzoo_export.shrink.repair import repaired
from taskzoo_export.shrink.shapes import Shape
from taskzoo_export.shrink.sharing import depths, shared
from taskzoo_export.shrink.store import Store
from taskzoo_export.shrink.student import Student
from taskzoo_export.shrink.survey import Ranking, survey
from taskzoo_export.shrink.timing import Clock, Costs

log = logging.getLogger("taskzoo")

# Sizes of samples, as the share of the time that one pass of the original over them takes, and the most tokens.
_TIMING, _VALIDATION, _SURVEY, _EFFECTS = (0.002, 4096), (0.008, 12_000), (0.018, 24_000), (0.002, 3000)
_STEPS_FOR = ((2, 20), (1, 0))
"""Milder shapes on the curve, and the minutes from which there are so many."""
_HOPELESS = 1.25
"""Once fewer layers give so many times the least error, still fewer are not tried."""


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

    def say(self, doing: str) -> None:
        log.info("%s (at most %s left)", doing, duration(max(self.seconds - self.clock(), 0)))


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
    return Plan(Costs(Shape(*costs[0]), *costs[1:]), on_device, [Shape(*each) for each in curve], *rest)


def make_plan(work: Work, feeds: Iterator[Feed], validation_feeds: Iterator[Feed]) -> Plan:
    """Also stores the lessons `validation`, and `lessons-0` for the batches that it took from `feeds`."""
    anatomy, store, start = work.anatomy, work.store, work.clock()
    work.say("Timing")
    first = take(feeds, 1)
    teach(anatomy, first[0], [])
    token_s = (work.clock() - start) / first[0][0].numel()

    def tokens(size: tuple[float, int]) -> float:
        return min(size[0] * work.seconds / max(token_s, 1e-9), size[1])

    first += take(feeds, tokens(_TIMING))
    costs = Costs.measure(anatomy, first, work.clock)
    token_s, speedup = costs.whole, work.request.speedup
    given = None if speedup else _given_size(work)
    layer_counts = depths(costs, anatomy.blocks, speedup) if speedup else []
    work.say("Ranking heads and feed-forward units")
    ranking, members, lessons = survey(anatomy, take(chain(first, feeds), tokens(_SURVEY), len(first)), work.loss)
    work.say("Measuring what the output needs each layer for")
    validation = [teach(anatomy, each, range(anatomy.depth)) for each in take(validation_feeds, tokens(_VALIDATION))]
    effects = Effects(anatomy, ranking, lessons[: len(take((x.feed for x in lessons), tokens(_EFFECTS), 2))], work.loss)
    errors = [] if given else effects.errors(members)
    del members

    def shape_at(depth: int, share: float) -> Shape:
        """A share of the way from the original to the result that has so many layers."""
        layers = effects.best_layers(round(anatomy.depth - share * (anatomy.depth - depth)))
        if given:
            whole = anatomy.feed_forward.count
            width = given[1] if share == 1 else whole - int(share * (whole - given[1])) // 8 * 8
            return Shape.even(layers, anatomy.attention.count, width)
        return shared(costs, anatomy.blocks, errors, layers, (speedup or 1) ** share)

    def cut(shape: Shape) -> Student:
        work.say(f"Trying {shape}")
        return Student(anatomy, ranking, work.loss, shape, repaired(anatomy, ranking, shape, lessons))

    tried: list[dict[str, Any]] = []
    for depth in [given[0]] if given else layer_counts:
        student = cut(shape_at(depth, 1))
        error = float(student.mean_errors(validation)[-1])
        log.info("  about %.2fx, error %.4g", costs.speedup(student.shape), error)
        if all(error < each["error"] for each in tried):
            best = student
        tried.append({**asdict(student.shape), "speedup": costs.speedup(student.shape), "error": error})
        if error > _HOPELESS * min(each["error"] for each in tried):
            break
    log.info("Chose %s", best.shape)
    steps = next(count for count, minutes in _STEPS_FOR if work.request.minutes >= minutes)
    milder = dict.fromkeys(shape_at(len(best.shape.layers), step / (steps + 1)) for step in range(1, steps + 1))
    curve = []
    for number, student in enumerate(chain((cut(x) for x in milder if x not in (costs.original, best.shape)), [best])):
        store.save(f"curve-{number}", student.layers.state_dict())
        curve.append(student.shape)
    for name, whole in (("validation", validation), ("lessons-0", lessons)):
        kept = [Lesson(x.feed, {end: x.sums[end] for end in best.shape.ends(anatomy.depth)}) for x in whole]
        store.save_lessons(name, kept)
    plan = Plan(costs, ranking, curve, tried, work.clock())
    store.save("plan", astuple(plan))
    return plan


def _given_size(work: Work) -> tuple[int, int]:
    """From --layers and --width."""
    whole = work.anatomy.depth, work.anatomy.feed_forward.count
    depth, width = work.request.layers or whole[0], work.request.width or whole[1]
    if depth > whole[0] or width > whole[1] or (depth, width) == whole:
        raise InputError(
            f"{work.request.source.name} has {whole[0]} layers of width {whole[1]}, and {depth} of width {width} is "
            "no smaller part of it. Lower --layers or --width."
        )
    return depth, width
