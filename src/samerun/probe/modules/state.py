"""B's weights, gradients and updates against A's. After each is measured, A's takes its place."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .interface import LiveShard, PendingUpdate
from .paths import owner
from .recording import Record, Recording, StoredTensor, assembled
from .values import CHUNK, FLOAT32_EPSILON, Array, Distance, HostTensor, distance, epsilon_of, rounding_limit

# Adam's 1 - beta ** step loses three digits where it is taken in float32.
_UPDATE_LIMIT = 1000 * FLOAT32_EPSILON


class WeightFollower:
    def __init__(self, reference: Recording, rank: int, emit: Callable[..., None]) -> None:
        """`rank` is the one of A whose copies count. `emit` takes the fields of a measure."""
        self._reference = reference
        self._rank = rank
        self._emit = emit
        self._copies: dict[str, str] = {}
        self._translations: list[Recording] = []
        self._fed: set[str] = set()

    def pair(self, copies: Mapping[str, str], translation: Recording | None) -> None:
        """`copies` has A's name for each weight that B holds as A does. `translation` has the others, in B's form."""
        self._copies.update(copies)
        if translation:
            self._translations.append(translation)

    def holds(self, step: int, root: str, weights: Mapping[str, LiveShard]) -> bool:
        """True if A has these weights below the path `root`, to a cast."""
        for name, shard in weights.items():
            shards = self._reference.shards("weights", step, f"{root}.{name}".lstrip("."), self._rank)
            if not shards or shards[0].whole != shard.whole:
                return False
            own = shard.read()
            if distance(own.array, assembled(shards, shard.start, own.array.shape)).relative > _cast_limit(own, shards):
                return False
        return True

    def start(self, what: str, step: int, weights: Mapping[str, LiveShard]) -> None:
        """Measure and replace the weights with which the watch begins. They may differ by a cast, and no more."""
        for name, shard in weights.items():
            shards = self._shards("weights", step, name)
            if not shards:
                continue
            if shards[0].whole != shard.whole:
                self._emit(what, name, distance=math.inf, limit=0, shapes=[shards[0].whole, shard.whole])
                continue
            own = shard.read()
            expected = assembled(shards, shard.start, own.array.shape)
            apart = distance(own.array, expected)
            worst = _worst_element(own.array, expected, apart) if apart.dd else 0
            self._emit(what, name, **_figures(apart), worst=worst, limit=_cast_limit(own, shards))
            if apart.dd:
                shard.write(expected)

    def gradients(self, step: int, updates: Mapping[str, PendingUpdate], limit: float, fed: set[str]) -> None:
        """Measure and replace the gradients. `fed` has the modules that got A's values at both of their boundaries."""
        found = {}
        for name, update in updates.items():
            shards = self._shards("gradients", step, name)
            if update.gradient is None:
                if any(shard.raw().any() for shard in shards):
                    self._emit("gradients", name, distance=math.inf, limit=limit, lacking="b", is_fed=True)
            elif self._is_paired(step, name, update.gradient):
                found[name] = self._feed_gradient(name, update.gradient, shards)
            for key, shard in update.state.items():
                self._feed_state(step, f"{name}/{key}", shard)
        scales = _scales({name: (figures["norm"], figures["count"]) for name, figures in found.items()})
        for name, figures in found.items():
            is_fed = owner(name) in fed
            self._emit("gradients", name, **_rescaled(figures, scales[name]), limit=limit, is_fed=is_fed)

    def updated(self, step: int, weights: Mapping[str, LiveShard], buffers: set[str], limit: float) -> None:
        """Measure the weights' change since `step` began, and replace them. `limit` is that of its gradients."""
        found = {}
        for name, shard in weights.items():
            if self._is_paired(step, name, shard) and self._is_paired(step + 1, name, shard):
                found[name] = self._feed_weight(step, name, shard)
        floats = {name: figures for name, figures in found.items() if name in buffers and figures["epsilon"]}
        scales = _scales({name: (figures["norm"], figures["count"]) for name, figures in floats.items()})
        for name, figures in found.items():
            is_fed = name in self._fed
            scale = scales.get(name, figures["norm"]) or figures["gap"]
            own_limit = _update_limit(figures, scale, 0 if is_fed else limit)
            knowledge = {"has_equal_gradient": is_fed, "is_fed": is_fed or name in buffers}
            self._emit("update", name, **_rescaled(figures, scale), limit=own_limit, step=step, **knowledge)
            self._fed.discard(name)

    def _feed_gradient(self, name: str, gradient: LiveShard, shards: list[StoredTensor]) -> Record:
        own = gradient.read()
        expected = assembled(shards, gradient.start, own.array.shape) if shards else np.zeros_like(own.array)
        apart = distance(own.array, expected)
        if apart.dd:
            gradient.write(expected)
        self._fed.add(name)
        is_whole = own.array.shape == gradient.whole
        own_norm = math.sqrt(max(apart.aa + 2 * apart.da + apart.dd, 0)) if is_whole else None
        return _figures(apart) | {"count": own.array.size, "own_norm": own_norm, "lacking": None if shards else "a"}

    def _feed_state(self, step: int, name: str, shard: LiveShard) -> None:
        shards = self._shards("state", step, name)
        if shards and shards[0].whole == shard.whole:
            shard.write(assembled(shards, shard.start, shard.read().array.shape))

    def _feed_weight(self, step: int, name: str, weight: LiveShard) -> Record:
        own = weight.read()
        shards = self._shards("weights", step + 1, name)
        before = assembled(self._shards("weights", step, name), weight.start, own.array.shape)
        after = assembled(shards, weight.start, own.array.shape)
        apart, size = _distance_of_changes(own, after, before)
        if apart.dd:
            weight.write(after)
        epsilon = max(epsilon_of(own.dtype), epsilon_of(shards[0].dtype))
        return _figures(apart) | {"count": own.array.size, "size": size, "epsilon": epsilon}

    def _is_paired(self, step: int, name: str, shard: LiveShard) -> bool:
        shards = self._shards("weights", step, name)
        return bool(shards) and shards[0].whole == shard.whole

    def _shards(self, what: str, step: int, name: str) -> list[StoredTensor]:
        weight, slash, key = name.rpartition("/") if what == "state" else (name, "", "")
        if weight in self._copies:
            return self._reference.shards(what, step, self._copies[weight] + slash + key, self._rank)
        shards = []
        for translation in self._translations:
            shards += translation.shards(what, step, name)
        return shards


def _update_limit(figures: Record, scale: float, gradient_limit: float) -> float:
    """For a change of the norm `scale`: the optimizer's rounding, and that of the far larger weight which takes it."""
    epsilon = figures["epsilon"]
    if not epsilon:
        return 0
    of_the_weight: float = 2 * epsilon * figures["size"] / scale if scale else 0
    return max(_UPDATE_LIMIT, rounding_limit(epsilon, 1), gradient_limit) + of_the_weight


def _cast_limit(own: HostTensor, shards: list[StoredTensor]) -> float:
    return 2 * max(epsilon_of(own.dtype), epsilon_of(shards[0].dtype))


def _figures(apart: Distance) -> dict[str, Any]:
    figures = {"distance": apart.relative, "gap": apart.gap, "norm": apart.norm}
    return figures | {"factor": apart.factor, "beyond_factor": apart.beyond_factor}


def _rescaled(figures: Record, scale: float) -> Record:
    if not scale or not math.isfinite(figures["gap"]):
        return figures
    return figures | {"distance": figures["gap"] / scale, "norm": scale, "share": figures["norm"] / scale}


def _scales(sizes: Mapping[str, tuple[float, int]]) -> dict[str, float]:
    """The norm that each tensor would have with elements as large as its module's largest, given norms and counts.

    The gradient of a bias before a norm, or of an attention's key, is nothing but rounding.
    """
    largest: dict[str, float] = defaultdict(float)
    for name, (norm, count) in sizes.items():
        module = owner(name)
        largest[module] = max(largest[module], norm / math.sqrt(count or 1))
    scales = {}
    for name, (norm, count) in sizes.items():
        typical = largest[owner(name)] * math.sqrt(count)
        # A tensor of an ordinary size is measured by its own.
        scales[name] = norm if norm > typical / 16 else typical
    return scales


def _worst_element(own: Array, expected: Array, apart: Distance) -> float:
    """The largest difference, relative to the element plus a typical one."""
    own, expected = own.reshape(-1), expected.reshape(-1)
    typical = apart.norm / math.sqrt(own.size)
    worst = 0.0 if math.isfinite(apart.dd) else math.inf
    with np.errstate(all="ignore"):
        for start in range(0, own.size, CHUNK):
            a = expected[start : start + CHUNK].astype("f8")
            ratios = np.abs(own[start : start + CHUNK] - a) / (np.abs(a) + typical)
            worst = max(worst, float(np.fmax.reduce(ratios, initial=0)))
    return worst


def _distance_of_changes(own: HostTensor, after: Array, before: Array) -> tuple[Distance, float]:
    """Between B's change and A's; and the norm of the weight, whose own rounding blurs both."""
    arrays = [array.reshape(-1) for array in (own.array, after, before)]
    sums = np.zeros(4)
    with np.errstate(all="ignore"):
        for start in range(0, after.size, CHUNK):
            b, a, old = (array[start : start + CHUNK] for array in arrays)
            a = a.astype("f8")
            change = a - old
            d = b - a
            chunk = d @ d, d @ change, change @ change, a @ a
            if math.isfinite(sum(chunk)):
                sums += chunk
            else:
                sums[:3] += distance(np.subtract(b, old, dtype="f8"), change)
    return Distance(*sums[:3].tolist()), math.sqrt(sums[3])
