"""Where the noise inputs of a graph come from. Each site's draws depend on one 64-bit key, and on nothing else."""

import functools
import hashlib
import math
from collections.abc import Sequence

import numpy as np

from ort_trainer._graph.noise import MASK_LEVELS, MULTIPLIERS, PINNED_KEY, UNIFORM_BITS, Distribution, NoiseSite

_BLOCK = 1 << 15  # words that stay in cache from one pass to the next

# A training bundle repeats all of this in standard operators, and so it is plain arithmetic on the step.
KEY_STRIDES = 0x9E3779B1, 0x632BE5AB  # what each step adds to the two halves of a key


def site_keys(stream: tuple[int, ...] | None, counts: Sequence[int]) -> np.ndarray:
    """Returns a key for each site, given their numbers of draws. The stream's second number is the step.

    Without a stream they are pinned: all sites draw alike, so two engines agree in whatever order they run.
    """
    if stream is None:
        return np.full(len(counts), PINNED_KEY, np.uint64)
    seed, step, *rest = stream
    moved = np.array([step * KEY_STRIDES[0] & 0xFFFFFFFF, step * KEY_STRIDES[1] & 0xFFFFFFFF], "<u4")
    keys: np.ndarray = (_first_keys((seed, *rest), len(counts)) + moved).view("<u8")[:, 0]
    return keys


def keys_for_run(
    sites: Sequence[NoiseSite], shapes: Sequence[Sequence[int]], stream: tuple[int, ...] | None, numbers: np.ndarray
) -> np.ndarray:
    """Returns each site's key. A ratio among the varying `numbers` takes none at 0 or 1: a fixed one has no site."""
    drawing = [
        index for index, site in enumerate(sites) if site.ratio_position is None or 0 < numbers[site.ratio_position] < 1
    ]
    keys = np.zeros(len(sites), np.uint64)
    if drawing:
        keys[drawing] = site_keys(stream, [math.prod(shapes[index]) for index in drawing])
    return keys


@functools.lru_cache(maxsize=16)
def _first_keys(numbers: tuple[int, ...], count: int) -> np.ndarray:
    return np.frombuffer(hashlib.shake_128(b"%d " * len(numbers) % numbers).digest(8 * count), "<u4").reshape(-1, 2)


def draw(distribution: Distribution, key: int, count: int, *, pinned: bool = False) -> np.ndarray:
    if distribution == "bits":
        return _words(key, -(-count // 2)).view(np.uint16)[:count]
    if distribution == "uniform" and pinned:
        # Comparing these with a ratio decides as comparing the bits with the rounded ratio does.
        return (draw("bits", key, count) + np.float32(0.5)) / np.float32(MASK_LEVELS)
    if distribution == "uniform":
        return (_words(key, count) >> 32 - UNIFORM_BITS).astype(np.float32) * np.float32(2.0**-UNIFORM_BITS)
    first, second = draw("uniform", key, 2 * count).reshape(-1, 2).T
    normal: np.ndarray = np.sqrt(-2 * np.log(1 - first)) * np.cos(np.float32(2 * np.pi) * second)  # Box-Muller
    return normal


def pinned_noise(distribution: Distribution, count: int) -> np.ndarray:
    return draw(distribution, PINNED_KEY, count, pinned=True)


def trial_cotangent(rank: int, shape: Sequence[int]) -> np.ndarray:
    """Returns the gradient that a check gives to an output. Equal elements would hide errors, as behind a softmax."""
    return np.asarray(draw("uniform", rank + 1 << 32, math.prod(shape)) * 2 - np.float32(0.9)).reshape(tuple(shape))


def _words(key: int, count: int) -> np.ndarray:
    """Hashes each position with the key, as `random_word` of the native kernels does."""
    words, low, high = np.arange(count, dtype=np.uint32), np.uint32(key & 0xFFFFFFFF), np.uint32(key >> 32)
    for start in range(0, count, _BLOCK):
        x = words[start : start + _BLOCK]
        x += low
        x ^= x >> 16
        x *= np.uint32(MULTIPLIERS[0])
        x ^= high
        x ^= x >> 15
        x *= np.uint32(MULTIPLIERS[1])
        x ^= x >> 16
    return words
