"""Where the noise inputs of a graph come from."""

from collections.abc import Callable

import numpy as np

from ort_trainer._graph.noise import MASK_LEVELS, Distribution

# Gives the next site's draws, from its distribution and their number.
NoiseSource = Callable[[Distribution, int], np.ndarray]


def seeded_noise(*key: int) -> NoiseSource:
    """A stream that depends on the key alone, whatever else the process draws."""
    generator = np.random.Generator(np.random.SFC64(key))

    def draw(distribution: Distribution, count: int) -> np.ndarray:
        if distribution == "bits":
            return generator.bit_generator.random_raw(-(-count // 4)).view(np.uint16)[:count]
        sample = generator.random if distribution == "uniform" else generator.standard_normal
        return sample(count, dtype=np.float32)

    return draw


def pinned_noise(distribution: Distribution, count: int) -> np.ndarray:
    """The same draws for every site of one size, so that two engines agree in whatever order they reach the sites."""
    if distribution == "uniform":
        # Comparing these with a ratio decides as comparing the bits with the rounded ratio does.
        return (pinned_noise("bits", count) + np.float32(0.5)) / np.float32(MASK_LEVELS)
    return seeded_noise(count)(distribution, count)
