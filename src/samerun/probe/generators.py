"""Reading and writing the random generators of Python and NumPy, which a job of any framework may draw from."""

import hashlib
import random
import sys
from typing import Any


def is_generator(thing: object) -> bool:
    """True if it is a generator that has a state. None of the object's own code runs."""
    kinds: tuple[type, ...] = (random.Random,)
    if numpy := sys.modules.get("numpy.random"):
        kinds += (numpy.Generator, numpy.RandomState)
    return issubclass(type(thing), kinds) and not issubclass(type(thing), random.SystemRandom)


def global_generators() -> dict[str, Any]:
    """By stream. It does not import NumPy."""
    generators = {"python": vars(random)["_inst"]}
    if numpy := sys.modules.get("numpy.random"):
        generators["numpy"] = numpy.mtrand._rand
    return generators


def read(generator: Any) -> Any:
    """A copy of the generator's state, in its library's own form."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def write(generator: Any, state: Any) -> None:
    """Put back a state that `read` returned."""
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def digest(state: Any) -> str:
    """Of a state that `read` returned, or of bytes."""
    if isinstance(state, tuple):  # Python's: a version, the words, and a spare normal value
        return f"{hash(state[1]) % 2**64:016x}"
    return hashlib.blake2b(_bytes(state), digest_size=8).hexdigest()


def _bytes(state: Any) -> bytes:
    if isinstance(state, bytes):
        return state
    if isinstance(state, dict):
        return b"".join(map(_bytes, state.values()))
    return state.tobytes() if hasattr(state, "tobytes") else repr(state).encode()
