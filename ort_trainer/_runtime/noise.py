"""Where the noise inputs of a graph come from. Each site's draws depend on one 64-bit key, and on nothing else."""

import hashlib
from collections.abc import Sequence

import numpy as np

from ort_trainer._graph.noise import MASK_LEVELS, Distribution

_BLOCK = 1 << 15  # words that stay in cache from one pass to the next


def site_keys(stream: tuple[int, ...] | None, counts: Sequence[int]) -> np.ndarray:
    """A key for each site, given their numbers of draws.

    Without a stream they are pinned: sites of one size draw alike, so two engines agree in whatever order they run.
    """
    if stream is None:
        return np.concatenate([site_keys((count,), [count]) for count in counts])
    return np.frombuffer(hashlib.shake_128(b"%d " * len(stream) % stream).digest(8 * len(counts)), "<u8")


def draw(distribution: Distribution, key: int, count: int, *, pinned: bool = False) -> np.ndarray:
    if distribution == "bits":
        return _words(key, -(-count // 2)).view(np.uint16)[:count]
    if distribution == "uniform" and pinned:
        # Comparing these with a ratio decides as comparing the bits with the rounded ratio does.
        return (draw("bits", key, count) + np.float32(0.5)) / np.float32(MASK_LEVELS)
    generator = np.random.Generator(np.random.SFC64(key))
    sample = generator.random if distribution == "uniform" else generator.standard_normal
    return sample(count, dtype=np.float32)


def pinned_noise(distribution: Distribution, count: int) -> np.ndarray:
    return draw(distribution, int(site_keys(None, [count])[0]), count, pinned=True)


def _words(key: int, count: int) -> np.ndarray:
    """Hashes each position with the key, as `random_word` of the native kernels does."""
    words, low, high = np.arange(count, dtype=np.uint32), np.uint32(key & 0xFFFFFFFF), np.uint32(key >> 32)
    for start in range(0, count, _BLOCK):
        x = words[start : start + _BLOCK]
        x += low
        x ^= x >> 16
        x *= np.uint32(0x7FEB352D)
        x ^= high
        x ^= x >> 15
        x *= np.uint32(0x846CA68B)
        x ^= x >> 16
    return words
