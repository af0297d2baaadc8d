import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from torch import nn
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

from rehearse.datamodules.lanes.datasets import Clip
from rehearse.datamodules.lanes.encoding import LaneGrid, encode_lanes
from rehearse.models.kernels.dispatch import use_reference_kernels
from rehearse.models.lanes.assignment import solve_assignment
from rehearse.models.lanes.geometry import (
    apply_nms,
    compute_line_iou,
    compute_straight_line,
    decode_points,
    make_initial_priors,
)
from rehearse.models.lanes.heads import RowHead
from rehearse.models.lanes.layers import Decoder
from rehearse.models.lanes.loss import LossConfig, compute_query_losses, compute_router_loss
from rehearse.models.lanes.memory import LanePointer, Memory
from rehearse.models.lanes.module import PHNet

SMALL = {"height": 64, "width": 128, "rows": 12, "samples": 6, "priors": 16, "channels": 8, "bottleneck": 8}
EXTENSIONS = {"refine_rows": True, "remember_lanes": True}
with_and_without_extensions = pytest.mark.parametrize("settings", [{}, EXTENSIONS], ids=["published", "extended"])


def make_model_and_clip(**settings):
    torch.manual_seed(0)
    model = PHNet(**SMALL | {"dropout": 0, "router_blocks": 1} | settings)
    for head in (model.network.spatial_head, model.network.temporal_head):
        nn.init.normal_(head.outputs[0].weight, std=0.5)
    lanes = [np.array([(x, 64), ((x + 64) / 2, 40), (64, 16)], float) for x in (20, 100)]
    targets = torch.stack([torch.from_numpy(encode_lanes(lanes[:count], model.grid)[0]) for count in (2, 1, 0, 2) * 2])
    starts = torch.tensor([[True, False, False, False], [True, False, True, False]])
    images = torch.randint(256, (2, 4, 64, 128, 3), dtype=torch.uint8)
    return model, Clip(images, starts, targets.unflatten(0, (2, 4)), torch.zeros(2))


def test_published_size_and_priors():
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in PHNet().parameters()) == 83_550_191 - 3 * (
            8_463_360 - 532_480 + 909_760 - 147_520
        )  # as published, less the merged layers
    line = compute_straight_line(make_initial_priors(240)[60], LaneGrid())
    assert line[[0, 10, 71]].tolist() == pytest.approx([0.0161, 0.1132, 0.7052], abs=1e-4)


def test_worked_examples_of_losses():
    assert compute_line_iou(torch.tensor([10.0, 30, 60]), LaneGrid()).tolist() == pytest.approx([0.5, 0, -1 / 3])
    target = torch.from_numpy(encode_lanes([np.array([(200, 384), (300, 284), (400, 184)], float)], LaneGrid())[0])
    predicted = torch.zeros(5, 78)
    predicted[3, 2:] = torch.cat([target[0, 2:6] + torch.tensor([0, 10 / 767, 0, 0]), (target[0, 6:] + 10) / 767])
    terms = compute_query_losses(predicted, target, torch.tensor([3, 0, 1, 2]), LaneGrid(), LossConfig())
    assert (terms["class_loss"] / 8).tolist() == pytest.approx([0.0173] * 3 + [0.1560, 0.0173], abs=1e-4)
    assert terms["geometry_loss"].tolist() == pytest.approx([0, 0, 0, 0.5 * 9.5 / 4, 0], abs=1e-4)
    assert terms["shape_loss"].tolist() == pytest.approx([0, 0, 0, 1.5 * 0.5, 0], abs=1e-4)


@given(st.integers(1, 8), st.integers(0, 40), st.sampled_from([2, 1000]), st.integers(0, 10**6))
def test_matching_is_as_cheap_as_hungarian_algorithms(lanes, spare, levels, seed):
    cost = torch.randint(-levels, levels, (3, lanes + spare, lanes), generator=torch.Generator().manual_seed(seed))
    cost += cost[..., :1].clone()  # so that lanes want the same queries
    for table, queries in zip(cost, solve_assignment(cost.float()), strict=True):
        assert len(set(queries.tolist())) == lanes
        assert table[queries, torch.arange(lanes)].sum() == table[linear_sum_assignment(table)].sum()


@given(st.integers(0, 10**6))
def test_suppression_is_greedy_loop(seed):
    torch.manual_seed(seed)
    lanes = torch.cat([torch.randn(30, 2), torch.rand(30, 4), 0.4 * torch.rand(30, 1) + 0.02 * torch.rand(30, 72)], 1)
    scores = lanes[:, :2].softmax(1)[:, 1]
    kept = []
    rows = [set(range(round(71 * y), min(72, round(71 * y) + round(71 * n)))) for y, n in lanes[:, [2, 5]].tolist()]
    for query in scores.argsort(descending=True).tolist():
        gaps = [(lanes[query] - lanes[other])[6:][list(rows[query] & rows[other])].abs().mean() for other in kept]
        if scores[query] >= 0.6 and len(rows[query]) > 1 and not any(767 * gap < 50 for gap in gaps):
            kept.append(query)
    queries, valid = apply_nms(lanes[None], LaneGrid(), 0.6)
    assert queries[valid].tolist() == kept[:4]


def test_lane_begins_at_its_start_and_is_clipped_to_image():
    xs = [0.5, -0.1, 0.2, 0.3, 0.4, 1.1, 0.6, 0.7]
    (points,) = decode_points(torch.tensor([[0, 0, 3 / 7, 0, 0, 4 / 7, *xs]]), LaneGrid(70, 101, 8))
    assert points == pytest.approx(np.array([[30, 40], [40, 30], [60, 10]]))


@with_and_without_extensions
def test_memory_reaches_later_frames_but_no_other_video(settings):
    model, clip = make_model_and_clip(**settings)
    other = clip.images.clone()
    other[1, 0] = 255 - other[1, 0]
    before, after = (model.eval().network(images, *clip[1:3]).heads[1] for images in (clip.images, other))
    assert (before != after).any(-1).any(-1).any(0).tolist() == [False] * 4 + [True, True, False, False]


def test_router_learns_to_send_queries_both_ways():
    torch.manual_seed(0)
    router = PHNet(**SMALL).network.routers[0]
    optimizer = torch.optim.Adam(router.parameters(), 0.002)
    for _ in range(150):
        kind = torch.rand(8, 16).argsort() % 3 - 1  # 1 where the cross-frame head does better, -1 where worse
        features = torch.randn(8, 16, 6, 8) + 3 * kind[..., None, None] * torch.eye(8)[0]
        optimizer.zero_grad()
        logits = router(features)
        compute_router_loss(logits[None], 2.0 + kind).backward()
        optimizer.step()
    assert logits[kind == 1].sigmoid().mean() > 0.9
    assert logits[kind == -1].sigmoid().mean() < 0.1


@pytest.mark.parametrize("memory_frames", [0, 2])
def test_tuned_step_equals_reference_one_and_reaches_every_weight(memory_frames, monkeypatch):
    model, clip = make_model_and_clip(memory_frames=memory_frames)
    with monkeypatch.context() as patch:
        patch.setattr("rehearse.models.lanes.layers.MIN_CHECKPOINTED_ELEMENTS", 0)
        patch.setattr("rehearse.models.lanes.layers.FRAMES_PER_GROUP", 2)
        plain = copy.deepcopy(model)
        loss = model.training_step(clip)["loss"]
    with use_reference_kernels():
        expected = plain.training_step(clip)["loss"]
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=1e-4)
    (loss + expected).backward()
    own, expected = (torch.cat([p.grad.flatten() for p in m.parameters() if p.requires_grad]) for m in (model, plain))
    assert (own - expected).norm() < 0.02 * expected.norm()  # a ReLU near zero may fall either way


@pytest.mark.parametrize("settings", [{}, EXTENSIONS, EXTENSIONS | {"memory_frames": 0}])
def test_mixed_precision_and_recomputation_leave_no_weight_untrained(settings, monkeypatch):
    monkeypatch.setattr("rehearse.models.lanes.layers.MIN_CHECKPOINTED_ELEMENTS", 0)
    model, clip = make_model_and_clip(**settings)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model.training_step(clip)["loss"]
    loss.backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []


@with_and_without_extensions
def test_step_never_asks_for_value(settings):
    """Fake tensors have none, so whatever would make a host wait for its GPU fails on them."""
    model, clip = make_model_and_clip(**settings)
    model.training_step(clip)  # builds the matching's tables
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, use_reference_kernels():
        loss = model.training_step(Clip(*map(mode.from_tensor, clip)))["loss"]
        with pytest.raises(DataDependentOutputException):
            loss.item()


def test_decoder_is_pytorchs_and_is_skipped_without_memory():
    decoder = Decoder(16, 8, 0.0)
    tokens = torch.randn(2, 5, 16)
    memory = torch.randn(2, 3, 16)
    valid = torch.tensor([[True, False, True], [False] * 3])
    expected = tokens[:1]
    for layer in decoder.layers:
        expected = layer(expected, memory[:1, [0, 2]])
    torch.testing.assert_close(decoder(tokens, memory, valid), torch.cat([decoder.norm(expected), tokens[1:]]))


def test_later_stages_add_to_previous_curve_whatever_their_pose():
    """With only a bias in the offsets' last layer, each stage adds that bias once more, at its own scale."""
    model, clip = make_model_and_clip(refine_rows=True)
    for head in (model.network.spatial_head, model.network.temporal_head):
        nn.init.zeros_(head.outputs[1].weight)
        nn.init.constant_(head.outputs[1].bias, 0.05)
        nn.init.zeros_(head.outputs[2].weight)
        nn.init.constant_(head.outputs[2].bias, 0.1)
    steps = model.network(*clip[:3]).heads[..., 6:].diff(dim=1)
    expected = torch.tensor([0.03, 0.015])[:, None, None, None].expand_as(steps)
    torch.testing.assert_close(steps, expected, atol=1e-4, rtol=0)


def test_row_head_moves_only_rows_near_evidence():
    head = RowHead(1, LaneGrid(rows=7), [6, 4, 2, 0])
    with torch.no_grad():
        head.hidden.weight.copy_(torch.tensor([[0.0, 1, 0]]))
        head.hidden.bias.zero_()
        head.output.weight[0] = 20
    sampled = torch.tensor([0.0, 1, 0, 0]).view(1, 1, 4, 1)  # the second from the top is row 4
    assert head(sampled).offsets.flatten().tolist() == pytest.approx([0, 0, 0, 0.5, 1, 0.5, 0])


def test_refined_loss_scores_lane_end_and_perpendicular_distance():
    """The lane is at 45 degrees. The prediction starts 2 rows late, ends on time, and is 10 pixels to the right."""
    target = torch.from_numpy(encode_lanes([np.array([(200, 384), (300, 284), (400, 184)], float)], LaneGrid())[0])
    predicted = torch.zeros(4, 78)
    predicted[0, 2:] = torch.cat([target[0, 2:6] + torch.tensor([2, 0, 0, -2]) / 71, (target[0, 6:] + 10) / 767])
    terms = compute_query_losses(predicted, target, torch.arange(4), LaneGrid(), LossConfig(1, refine_rows=True))
    distance = 2 * 10 / 2**0.5
    assert terms["geometry_loss"][0].item() == pytest.approx(0.5 * 3 * 1.5 / 4, abs=1e-4)
    assert terms["shape_loss"][0].item() == pytest.approx(1 - (30 - distance) / (30 + distance), abs=1e-4)


def test_pointer_copies_nearest_remembered_lane_and_ignores_other_slots():
    pointer = LanePointer(4, LaneGrid(rows=3, max_lanes=3))
    for parameter in pointer.parameters():
        nn.init.zeros_(parameter)
    nn.init.constant_(pointer.output.bias, -10)

    def make_vertical_lanes(*xs):
        return torch.tensor([[[0, x, 0, x, 0.5, 1.5, x, x, x] for x in xs]])

    lanes = make_vertical_lanes(0.2, 0.8)
    remembered = make_vertical_lanes(0.1, 0.9, 0.2, 0.8)  # two lanes, an empty slot and the background
    features = torch.zeros(1, 2, 4)
    memory = Memory(torch.zeros(1, 4, 4), torch.tensor([[True, True, False, True]]))
    copied = pointer(features, lanes, memory, remembered)
    torch.testing.assert_close(copied, torch.cat([lanes[..., :2], remembered[:, :2, 2:]], -1), atol=1e-4, rtol=0)
    empty_memory = memory._replace(valid=torch.zeros_like(memory.valid))
    torch.testing.assert_close(pointer(features, lanes, empty_memory, remembered), lanes)
