import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from countihc.training import losses
from countihc.training.distil.agglomerate import compute_distillation_loss
from countihc.training.distil.rats import compute_teacher_weights, select_teacher


def make_maps(*classes):
    return torch.tensor([[[row] for row in classes]], dtype=torch.float32)


def test_count_loss_class_weights():
    # 3 and 15 true cells give weights of 1/2 and 1/4, or 4/3 and 2/3. The errors are 1 and 3.
    assert losses.compute_count_loss(make_maps([1, 1], [9, 9]), make_maps([3, 0], [7, 8])) == pytest.approx(4 / 3 + 2)


def test_classification_loss_values():
    log_odds = make_maps([math.log(3), 0])
    loss = losses.compute_tumour_loss(log_odds, tumour=make_maps([2, 0]), other=make_maps([1, 1]))
    assert loss == pytest.approx(-2 * math.log(0.75) - math.log(0.25) - math.log(0.5))
    assert losses.compute_class_loss(make_maps([1], [3]), make_maps([1], [0])) == pytest.approx(math.log(4), abs=1e-4)
    assert losses.compute_centre_loss(torch.zeros(1, 4, 1, 1), torch.eye(2)[None, None]) == pytest.approx(
        2 * math.log(2)
    )
    assert losses.compute_consistency_loss(log_odds, make_maps([0, 0]), nuclei=make_maps([2, 5])) == pytest.approx(
        0.5 * math.log(3)
    )


def test_variation_loss_value():
    assert losses.compute_variation_loss(make_maps([1, 3]), make_maps([2, 0])) == pytest.approx(2 * (0.75 + 0.75))
    assert losses.compute_variation_loss(make_maps([1, 3]), make_maps([0, 0])) == 0


def test_transport_loss_single_point():
    # A quarter of the mass lies on the point, and the rest 8 pixels away, where β is higher by 64 + 10 ln 3.
    density = make_maps([1, 3], [5, 5]).requires_grad_()
    points = torch.tensor([[[[4.0, 4.0]], [[math.nan, math.nan]]]])
    loss = losses.compute_transport_loss(density, points, block_px=8, steps=100)
    loss.backward()
    beta = 64 + 10 * math.log(3)
    assert loss.item() == pytest.approx(0.75 * 64)
    assert density.grad.flatten().tolist() == pytest.approx([-0.75 * beta / 4, 0.25 * beta / 4, 0, 0], abs=1e-3)


def test_exclusivity_loss_value():
    assert losses.compute_exclusivity_loss(make_maps([1, 0], [0, 1])) == 0
    assert losses.compute_exclusivity_loss(make_maps([0.1, 2], [0.1, 3])) == pytest.approx(0.25 * 0.01 + 6)


def test_bin_and_poisson_loss_values():
    logits = torch.tensor([1.0, 2, 5]).log().view(1, 1, 3, 1, 1).expand(1, 1, 3, 1, 3)
    assert losses.compute_bin_loss(logits, make_maps([0, 7, 1]), make_maps([1, 1, 0])) == pytest.approx(
        -math.log(1 / 8 * 5 / 8)
    )
    assert losses.compute_poisson_loss(make_maps([2, 0.5]), make_maps([1, 0])) == pytest.approx(
        1.5 - math.log(2), abs=1e-4
    )


@given(st.lists(st.tuples(st.floats(12, 52), st.floats(12, 36)), min_size=1, max_size=9))
def test_block_counts_conserve_mass(xy):
    points = torch.tensor([[[*xy, (math.nan, math.nan)]]])
    sharp, blurred = (
        losses.compute_block_counts(points, (12, 16), block_px=4, blur_px=blur_px) for blur_px in (0, 2.5)
    )
    x, y = (points[0, 0, 0] // 4).int()
    assert sharp.sum() == len(xy)
    assert sharp[0, 0, y, x] >= 1
    assert blurred.sum() == pytest.approx(len(xy), abs=1e-3)


def test_ranking_loss_constant_and_scale():
    counts = torch.tensor([[1.0, 2, 3], [2, 2, 2], [3, 2, 1], [30, 20, 10]])
    assert losses.compute_ranking_loss(counts, margin=0.2).tolist() == pytest.approx([0, 0.2, 2.6 / 3, 2.6 / 3])


def test_select_teacher_tie():
    selected_index, is_tied = select_teacher(
        torch.tensor([[0.0, 0, 1], [2, 1, 3]]), torch.tensor([[0.1, 0.5, 0.9]] * 2)
    )
    assert selected_index.tolist() == [1, 1]
    assert is_tied.tolist() == [True, False]


def test_teacher_weights_by_strategy():
    ranking = torch.tensor([[0.0, 0.1, 0.9], [0.9, 0.1, 0.0]]).repeat(1000, 1)
    torch.manual_seed(0)

    def compute_weights(strategy, per="sample"):
        return compute_teacher_weights(
            strategy,
            ranking_losses=ranking,
            tie_breaker=torch.zeros_like(ranking),
            distillation_losses=ranking,
            per=per,
        )

    assert compute_weights("rats")[:2].tolist() == [[1, 0, 0], [0, 0, 1]]
    assert compute_weights("rats", "batch")[:2].tolist() == [[0, 1, 0]] * 2
    assert compute_weights("equal")[0].tolist() == pytest.approx([1 / 3] * 3)
    assert (compute_weights("tdrop")[::2] > 0).float().mean(dim=0).tolist() == pytest.approx([0.5, 0.5, 1], abs=0.05)


def test_distillation_loss_value():
    assert compute_distillation_loss(torch.tensor([[[1.0, 0]]]), torch.tensor([[[0.0, 3]]])) == pytest.approx(
        (1 + (0.5 + 2.5) / 2) / 2
    )
