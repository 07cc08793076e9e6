"""A seed for every call, from the run's secret one."""

import hashlib
import itertools

# NumPy accepts no seed of more bits.
MODEL_SEED_BITS = 32


class Seeds:
    """Knowing some of the seeds tells nothing about the rest, and none comes twice."""

    def __init__(self, secret: int) -> None:
        self._secret = secret
        self._used: set[int] = set()

    def draw(self, *position: object, bits: int) -> int:
        # A long run must not use them all up.
        bits = max(bits, len(self._used).bit_length() + 1)
        for attempt in itertools.count():
            digest = hashlib.blake2b(repr((self._secret, position, attempt)).encode(), digest_size=8).digest()
            seed = int.from_bytes(digest, "big") >> (64 - bits)
            if seed not in self._used:
                break
        self._used.add(seed)
        return seed


def model_seed(secret: int) -> int:
    """The seed of a model's weights, which is the only seed that the worker is told."""
    return Seeds(secret).draw("model", bits=MODEL_SEED_BITS)
