"""The config values that two sides of a conversion must agree on."""

import math
from typing import Any, NamedTuple

from samerun.core.checkpoint import Value
from samerun.matching.conventions.file import Setting
from samerun.matching.settings import Settings

TIED_HEAD = "tie_word_embeddings"
_SHARED = (
    "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim", "n_layer", "n_head",
    "rope_theta", "rope_type", "partial_rotary_factor", "sliding_window", "num_experts_per_tok",
    "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "hidden_act", "activation_function",
    "attn_logit_softcapping", "final_logit_softcapping", TIED_HEAD,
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


class SettingPairs:
    """`plain` is the side that a convention calls A, and `foreign` the one that it calls B."""

    def __init__(self, settings: dict[str, Setting], plain: Settings, foreign: Settings) -> None:
        self._settings = settings
        self._plain = {name: plain.find(*setting.a) for name, setting in settings.items()}
        self._foreign = {
            name: foreign.find(*setting.b) if setting.b_when is None or foreign.get(setting.b_when) else None
            for name, setting in settings.items()
        }

    def compare(self, *, is_reversed: bool) -> tuple[list[str], list[Disagreement]]:
        """The names of those that are equal, and those that are not. One that a side lacks is in neither list."""
        agreed, disagreements = [], []
        for name in self._settings:
            plain, foreign = self._plain[name], self._foreign[name] or self._assumed(name)
            setting = self._settings[name]
            if plain or foreign:
                plain = plain or _default(setting.a, setting.neutral, self._plain)
                foreign = foreign or _default(setting.b, setting.neutral, self._foreign)
            if plain is None or foreign is None:
                continue
            if _are_equal(plain.value, foreign.value):
                agreed.append(name)
            else:
                disagreements.append(Disagreement(name, *((foreign, plain) if is_reversed else (plain, foreign))))
        return agreed, disagreements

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
