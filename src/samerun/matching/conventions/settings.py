"""The config values that two sides of a conversion must agree on."""

import math
from typing import Any, NamedTuple

from samerun.core.checkpoint import Value
from samerun.matching.conventions.file import Setting
from samerun.matching.settings import Settings

_SHARED = ("num_attention_heads", "num_key_value_heads", "rope_theta", "rms_norm_eps", "layer_norm_eps", "hidden_act")
SHARED = {name: Setting([name], [name]) for name in _SHARED}
"""For two sides with no convention between them: what both have, under Hugging Face's names."""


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
        """What the loader takes for a value that its config lacks. Nothing, if the whole config is missing."""
        setting = self._settings[name]
        if isinstance(setting.otherwise, str):
            return self._foreign.get(setting.otherwise)
        if setting.otherwise is None or not setting.b or not any(self._foreign.values()):
            return None
        return Value((f"default for {setting.b[0]}",), setting.otherwise)


def _are_equal(a: Any, b: Any) -> bool:
    if isinstance(a, int | float) and isinstance(b, int | float) and float in (type(a), type(b)):
        return max(abs(a), abs(b)) < 1e300 and math.isclose(a, b, rel_tol=1e-6)  # GGUF stores float32
    return bool(a == b)
