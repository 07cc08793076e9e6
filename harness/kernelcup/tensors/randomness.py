"""The global generators that a task or an entry may draw from: Python's, NumPy's and torch's."""

import pickle
import random

import numpy
import torch

# A problem and its solution are both imported under this seed, since each may draw the same constants.
IMPORT_SEED = 0


def set_seed(seed: int = 42) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    # torch.manual_seed would spend most of a millisecond noting a traceback for each absent backend.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(seed)


def generator_states() -> bytes:
    """Two of these are equal only if nothing was drawn between them."""
    of_torch = [generator.get_state().numpy() for generator in _torch_generators()]
    return pickle.dumps((random.getstate(), numpy.random.get_state(), of_torch))


def restore_generators(states: bytes) -> None:
    of_python, of_numpy, of_torch = pickle.loads(states)
    random.setstate(of_python)
    numpy.random.set_state(of_numpy)
    for generator, state in zip(_torch_generators(), of_torch, strict=False):
        generator.set_state(torch.from_numpy(state))


def _torch_generators() -> list[torch.Generator]:
    """A GPU's generator is listed only once CUDA has been initialised."""
    return [torch.default_generator, *torch.cuda.default_generators]
