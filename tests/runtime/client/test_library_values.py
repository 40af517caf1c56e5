"""Arrays and tensors that cross a link to a worker and back."""

import numpy as np

import actors
from tests.libraries import needs_torch


class Doubler(actors.Actor):
    async def double(self, values):
        for value in values:
            value *= 2
        return values


async def test_each_array_that_arrives_is_writable_and_separate(cluster):
    doubler, array = await cluster.spawn(Doubler), np.ones(500_000)
    first, second = await doubler.double([array, array])
    first += 1
    assert (array.sum(), first.sum(), second.sum()) == (500_000, 1_500_000, 1_000_000)


@needs_torch
async def test_a_worker_imports_the_library_that_a_value_needs(cluster):
    import torch

    tensor = torch.ones(500, 500, dtype=torch.bfloat16)
    [doubled] = await (await cluster.spawn(Doubler)).double([tensor])
    torch.testing.assert_close(doubled, tensor * 2)
    assert tensor.max() == 1
