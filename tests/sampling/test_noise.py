import numpy as np
import pytest
import torch
from scipy import stats

from sooner.backends.variants import choose_variant
from sooner.sampling.noise import Stream, gumbel, noise_bits, noise_key


@pytest.mark.parametrize("key", [0, 2**64 - 1, noise_key(1, Stream.TARGET, 5)])
def test_the_kernels_follow_the_definition(variant, key):
    count = 200_003
    bits, values = np.empty(count, np.uint32), np.empty(count, np.float32)
    choose_variant().noise(key, bits, values)
    expected = noise_bits(key, count)
    assert np.array_equal(bits, expected.numpy())
    # Near 1, float32 has few uniforms to choose from; those are the losing draws.
    tolerance = torch.where(gumbel(expected) > -1.5, 1e-5, 0.05)
    assert ((torch.from_numpy(values) - gumbel(expected)).abs() < tolerance).all()


def test_noise_is_gumbel():
    values = gumbel(noise_bits(noise_key(0, Stream.TARGET, 0), 100_000))
    assert stats.kstest(values.numpy(), "gumbel_r").pvalue > 1e-3


def test_seeds_streams_and_positions_do_not_trade_places():
    keys = [
        noise_key(seed, stream, position) for seed in range(-50, 50) for stream in Stream for position in range(100)
    ]
    assert len(set(keys)) == len(keys)
