"""The parts of the method, on models whose right answer is known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from taskzoo import InputError, Network
from taskzoo.testing import tiny_checkpoint
from taskzoo_embedding.distil import agreement
from taskzoo_export.shrink import losses
from taskzoo_export.shrink.algebra import Moments, backward_elimination, damped, forward_selection
from taskzoo_export.shrink.anatomy import Anatomy
from taskzoo_export.shrink.compact import compacted
from taskzoo_export.shrink.effects import Effects
from taskzoo_export.shrink.judging import allowed_speedup
from taskzoo_export.shrink.lessons import teach
from taskzoo_export.shrink.repair import repaired
from taskzoo_export.shrink.shapes import Block, Shape
from taskzoo_export.shrink.sharing import depths, shared
from taskzoo_export.shrink.student import Student
from taskzoo_export.shrink.survey import survey
from taskzoo_export.shrink.timing import Costs


@pytest.fixture(params=["bert", "modernbert"])
def anatomy(request, tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", request.param, num_hidden_layers=4)
    backbone = transformers.AutoModel.from_pretrained(folder).eval().requires_grad_(False)
    torch.manual_seed(0)
    return Anatomy(Network(backbone, torch.nn.Identity(), "token"))


def feeds(count):
    return [(torch.randint(5, 90, (12, 20)),) for _ in range(count)]


def test_the_layers_heads_and_units_that_do_nothing_are_the_ones_removed(anatomy):
    for module in anatomy.layers[2].modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.zero_()
    for layer in anatomy.layers:
        layer.get_parameter(f"{anatomy.feed_forward.out}.weight")[:, ::2] = 0
    anatomy.layers[1].get_parameter(f"{anatomy.attention.out}.weight")[:, 16:48] = 0
    ranking, members, lessons = survey(anatomy, feeds(8), losses.values)
    effects = Effects(anatomy, ranking, lessons[:2], losses.values)
    costs = Costs(Shape.even((0, 1, 2, 3), 4, 128), 1, fixed=0, layer=0, head=32, unit=1)
    shape = shared(costs, anatomy.blocks, effects.errors(members), effects.best_layers(3), 1024 / 608)
    assert (shape.layers, shape.heads) == ((0, 1, 3), (4, 2, 4))
    assert set(ranking.heads[1, :2].tolist()) == {0, 3}
    assert set(ranking.units[1, :96].tolist()) >= set(range(1, 128, 2))
    smaller = anatomy.assemble(shape, repaired(anatomy, ranking, shape, lessons))
    ((ids,),) = feeds(1)
    actual, expected = smaller.backbone(ids)[0], anatomy.network.backbone(ids)[0]
    # Not exact: BERT's empty layer still normalises each token, which least squares can only come near.
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_refitting_beats_cutting_alone_on_new_text(anatomy):
    ranking, _, lessons = survey(anatomy, feeds(12), losses.values)
    shape, unseen = Shape((0, 2), (3, 2), (64, 48)), [teach(anatomy, feed, [1, 3]) for feed in feeds(2)]
    cut = [anatomy.narrowed(index, ranking.best(index, counts)) for index, counts in shape.counts()]
    plain, refitted = (
        Student(anatomy, ranking, losses.values, shape, layers).mean_errors(unseen)
        for layers in (cut, repaired(anatomy, ranking, shape, lessons))
    )
    assert (refitted < 0.85 * plain).all()


def test_zeros_fill_a_checkpoint_and_are_taken_out_again_with_no_change_of_answer(anatomy):
    shape, ((ids,),) = Shape((0, 1, 3), (1, 4, 3), (40, 8, 96)), feeds(1)
    layers = [anatomy.narrowed(x, [torch.randperm(4)[:a], torch.randperm(128)[:b]]) for x, (a, b) in shape.counts()]
    expected = anatomy.assemble(shape, layers).backbone(ids)[0]
    filled = anatomy.assemble(shape, anatomy.blank(Shape.even(shape.layers, 4, 96)))
    filled.backbone.get_submodule(anatomy.path).load_state_dict(anatomy.stored(shape, layers))
    compact = compacted(filled).backbone
    assert compact.num_parameters() == anatomy.parameters_of(shape) < filled.backbone.num_parameters()
    for backbone in (filled.backbone, compact):
        torch.testing.assert_close(backbone(ids)[0], expected)
    assert compacted(anatomy.network) is anatomy.network


@pytest.mark.parametrize(("family", "divisible"), [("distilbert", True), ("roberta", True), ("mpnet", False)])
def test_heads_are_taken_out_only_where_a_layer_runs_without_them(tmp_path, family, divisible):
    backbone = transformers.AutoModel.from_pretrained(tiny_checkpoint(tmp_path / "model", family)).eval()
    assert Anatomy(Network(backbone, torch.nn.Identity(), "token")).attention.divisible is divisible


def test_a_group_that_repeats_another_goes_last_and_the_variance_adds_up():
    torch.manual_seed(0)
    inputs = torch.randn(4000, 12)
    inputs[:, 8:] = inputs[:, :4] + 0.1 * torch.randn(4000, 4)
    weight = torch.diag(torch.tensor([5.0] * 4 + [1.0] * 4 + [3.0] * 4))
    order, explained = backward_elimination(inputs.T.cov(), weight, 4)
    assert order.tolist() == [0, 1, 2]
    assert float(explained.sum()) == pytest.approx(float((inputs @ weight).var(0).sum()), rel=1e-4)


def test_units_that_repeat_others_come_last():
    torch.manual_seed(0)
    units = torch.randn(4000, 64) * torch.linspace(3, 1, 64)
    # The last 16 are noisy copies of the first 16. Alone, each explains more than any of those between.
    units[:, 48:] = units[:, :16] + 3 * torch.randn(4000, 16)
    weight = torch.diag(torch.tensor([5.0] * 16 + [1.0] * 32 + [0.0] * 16))
    order = forward_selection(damped(units.T.cov(), 1e-6), weight)[0].tolist()
    assert sorted(order) == list(range(64))
    assert set(order[:48]) & set(range(48, 64)) == set()


def test_moments_of_a_stream_match_numpy_though_a_column_is_almost_constant():
    torch.manual_seed(0)
    x, y, weights = torch.randn(5000, 400), torch.randn(5000, 4), torch.rand(5000)
    x[:, 0] += 1e4
    moments = Moments()
    for part in zip(*(each.split(700) for each in (x, y, weights)), strict=True):
        moments.add(*part)
    found = moments.result()
    expected = np.cov(torch.cat([x, y], 1).double().T, aweights=weights.double(), ddof=0)
    np.testing.assert_allclose(found.xx, expected[:400, :400], atol=1e-4)
    np.testing.assert_allclose(found.xy, expected[:400, 400:], atol=1e-4)
    np.testing.assert_allclose(found.yy, expected[[400, 401, 402, 403], [402, 403, 402, 403]], atol=1e-4)


BLOCKS = (Block((), "", 12, 64), Block((), "", 3072))
COSTS = Costs(Shape.even(tuple(range(12)), 12, 3072), 12.2, fixed=0.2, layer=0.1, head=0.3 / 12, unit=0.6 / 3072)


def test_the_depths_tried_are_those_that_can_be_fast_enough():
    assert depths(COSTS, BLOCKS, 2) == [12, 10, 8]
    assert depths(COSTS, BLOCKS, 30) == [1]
    with pytest.raises(InputError, match="one narrow layer gives 36"):
        depths(COSTS, BLOCKS, 40)


def test_time_goes_to_the_blocks_that_need_it_and_is_used_up():
    errors = [[(index + 1) / torch.arange(1, x.count + 2) * x.count for x in BLOCKS] for index in range(12)]
    shape = shared(COSTS, BLOCKS, errors, tuple(range(12)), 2)
    assert 2 <= COSTS.speedup(shape) < 2.02
    assert list(shape.widths) == sorted(shape.widths)
    assert shape.heads[0] < shape.heads[-1]
    first_token_only = shared(replace(COSTS, last_share=0.02), BLOCKS, errors, tuple(range(12)), 2)
    assert first_token_only.widths[-1] == 3072 > shape.widths[-1]


def test_the_allowed_speedup_lies_between_what_passed_and_what_failed():
    def point(speedup, agreement, passed):
        return {"speedup": speedup, "agreement": agreement, "drop": None, "passed": passed}

    curve = [point(1.4, 0.98, True), point(2, 0.9, False), point(2, 0.95, False)]
    assert allowed_speedup(curve, {"floor": 0.97, "ideal": 1}) == pytest.approx({"measured": 1.4, "estimated": 1.6})
    assert allowed_speedup(curve[1:], {"floor": 0.97, "ideal": 1}) == pytest.approx({"measured": 1, "estimated": 1.6})


def test_a_place_is_compared_with_those_of_its_own_row():
    torch.manual_seed(0)
    logits = torch.randn(6, 2)
    moved = logits + torch.tensor([5.0, 5, 5, -2, -2, -2])[:, None]
    assert losses.places(moved, logits, 2) == pytest.approx(0, abs=1e-6)
    assert losses.places(moved, logits, 1) > 0.1


def test_rotated_vectors_rank_alike_but_share_no_index():
    random = np.random.default_rng(0)
    vectors, rotation = random.normal(size=(200, 32)), np.linalg.qr(random.normal(size=(32, 32)))[0]
    ranking, neighbours, mixed, cosine = agreement(vectors, vectors @ rotation)
    assert (ranking.value, neighbours.value) == pytest.approx((1, 1))
    assert mixed.value < 0.2
    assert abs(cosine.value) < 0.2
    assert not agreement(vectors, random.normal(size=(200, 32)))[0].passed
