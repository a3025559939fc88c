import pytest
import torch

from i2i_zoo.models.training_buffers import ImagePool, RecentMean


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_pool_fills_then_swaps_half_of_the_images_and_drops_none(batch_size):
    pool, numbers = ImagePool(5), torch.arange(900.0)
    returned = torch.cat([pool(batch.view(-1, 1, 1, 1).expand(-1, 2, 3, 4)) for batch in numbers.split(batch_size)])[
        :, 1, 2, 3
    ]
    assert returned[:5].equal(numbers[:5])
    assert (returned != numbers).float().mean().item() == pytest.approx(0.5, abs=0.05)
    assert sorted([*returned[5:].tolist(), *pool.images[:, 0, 0, 0].tolist()]) == numbers.tolist()
    assert pool.images.min() > 800


def test_an_empty_pool_returns_its_input_detached():
    fakes = torch.rand(2, 3, 4, 5, requires_grad=True)
    assert ImagePool(0)(fakes).equal(fakes) and not ImagePool(0)(fakes).requires_grad


def test_a_recent_mean_starts_from_ones_and_covers_only_its_window():
    mean = RecentMean(2)
    assert [mean(torch.tensor(value)).item() for value in (3.0, 5.0, 9.0)] == [2, 4, 7]
