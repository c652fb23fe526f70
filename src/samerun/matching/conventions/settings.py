"""The config values that two sides of a conversion must agree on."""

import itertools
import math
from typing import Any, NamedTuple

from samerun.core.checkpoint import Value
from samerun.matching.conventions.file import Setting
from samerun.matching.settings import Settings

_SHARED = (
    "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim", "n_layer", "n_head",
    "rope_theta", "rope_type", "partial_rotary_factor", "sliding_window", "num_experts_per_tok",
    "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "hidden_act", "activation_function",
    "attn_logit_softcapping", "final_logit_softcapping", "tie_word_embeddings",
)  # fmt: skip
_ROTARY_SCALE = ["rope_scaling.factor", "rope_parameters.factor", "full_attention.factor"]


def shared_settings(a: Settings, b: Settings) -> dict[str, Setting]:
    """For two sides with no convention between them: what both have, under Hugging Face's names."""
    # Other libraries have other words for a rotary scaling, so its absence says nothing there.
    neutral = 1 if a.get("model_type") and b.get("model_type") else None
    rotary_scale = Setting(_ROTARY_SCALE, _ROTARY_SCALE, neutral=neutral)
    return {name: Setting([name], [name]) for name in _SHARED} | {"rotary_scale": rotary_scale}


class Disagreement(NamedTuple):
    name: str
    a: Value
    b: Value


class Comparison(NamedTuple):
    agreed: list[str]
    """The names of the settings that are equal."""
    disagreements: list[Disagreement]
    one_sided: list[str]
    """The keys of the values that have no counterpart, and were not compared."""


class SettingPairs:
    """`plain` is the side that a convention calls A, and `foreign` the one that it calls B."""

    def __init__(self, settings: dict[str, Setting], plain: Settings, foreign: Settings) -> None:
        self._settings = settings
        self._sides = plain, foreign
        self._plain = {name: plain.find(*setting.a) for name, setting in settings.items()}
        self._foreign = {
            name: foreign.find(*setting.b) if setting.b_when is None or foreign.get(setting.b_when) else None
            for name, setting in settings.items()
        }

    def compare(self, *, is_reversed: bool) -> Comparison:
        found = Comparison([], [], [])
        for name, setting in self._settings.items():
            in_plain = self._sides[0].find_all(*setting.a)
            in_foreign = self._sides[1].find_all(*setting.b) if self._foreign[name] else []
            pairs = self._pairs(name, in_plain, in_foreign)
            unequal = [(plain, foreign) for plain, foreign in pairs if not _are_equal(plain.value, foreign.value)]
            found.disagreements.extend(Disagreement(name, *(pair[::-1] if is_reversed else pair)) for pair in unequal)
            if pairs and not unequal:
                found.agreed.append(name)
            compared = {value.key for value in itertools.chain(*pairs)}
            found.one_sided.extend(value.key for value in (*in_plain, *in_foreign) if value.key not in compared)
        return found

    def number(self, text: str) -> int:
        """A number as it is written, or the value of the setting of that name. Raises KeyError if it has none."""
        found = int(text) if text.isascii() and text.isdigit() and len(text) < 12 else self.whole_number(text)
        if found is None:
            raise KeyError(text)
        return found

    def whole_number(self, name: str) -> int | None:
        otherwise = self._settings[name].otherwise if name in self._settings else None
        for each in (name, str(otherwise)):
            value = self._plain.get(each) or self._foreign.get(each)
            if value and type(value.value) is int:
                return value.value
        return None

    def _pairs(self, name: str, in_plain: list[Value], in_foreign: list[Value]) -> list[tuple[Value, Value]]:
        """The outermost value of each side, and any others that have the same key, as in a nested config."""
        setting = self._settings[name]
        plain, foreign = self._plain[name], self._foreign[name] or self._assumed(name)
        if plain or foreign:
            plain = plain or _default(setting.a, setting.neutral, self._plain)
            foreign = foreign or _default(setting.b, setting.neutral, self._foreign)
        if plain is None or foreign is None:
            return []
        pairs = {(plain.key, foreign.key): (plain, foreign)}
        namesakes = {value.key: value for value in in_foreign}
        for value in in_plain:
            if value.key in namesakes:
                pairs[value.key, value.key] = value, namesakes[value.key]
        return list(pairs.values())

    def _assumed(self, name: str) -> Value | None:
        """What B's loader takes for a value that its config lacks."""
        setting = self._settings[name]
        if isinstance(setting.otherwise, str):
            return self._foreign.get(setting.otherwise)
        return _default(setting.b, setting.otherwise, self._foreign)


def _default(keys: list[str], number: float | None, config: dict[str, Value | None]) -> Value | None:
    """A value to stand for one that a side lacks. None if that side's whole config is missing."""
    if number is None or not keys or not any(config.values()):
        return None
    return Value((f"default for {keys[0]}",), number)


def _are_equal(a: Any, b: Any) -> bool:
    if isinstance(a, int | float) and isinstance(b, int | float) and float in (type(a), type(b)):
        return max(abs(a), abs(b)) < 1e300 and math.isclose(a, b, rel_tol=1e-6)  # GGUF stores float32
    return bool(a == b)
