"""What a check has found and read so far."""

from collections import Counter
from dataclasses import dataclass, field

from samerun.core.errors import DamageError, SamerunError
from samerun.integrity.damage import Damage, from_error
from samerun.storage import Store


@dataclass
class ScanResult:
    store: Store
    damage: list[Damage] = field(default_factory=list)
    unreadable: dict[str | None, SamerunError] = field(default_factory=dict)
    """For each file, the first error that kept some of it from being checked."""
    by_seal: Counter[str] = field(default_factory=Counter)
    """For each file, how many of its bytes were compared with a seal."""
    by_crc: Counter[str] = field(default_factory=Counter)

    def note(self, error: SamerunError, file: str | None = None) -> None:
        if isinstance(error, DamageError):
            self.damage.append(from_error(error, self.store))
        else:
            self.unreadable.setdefault(file, error)

    def add_flaws(self, flaws: list[Damage]) -> None:
        """Puts the flaws that headers show before the other damage, but for those that a checksum has reported."""
        pinned = {(one.cause, one.file, one.span) for one in self.damage if one.span}
        self.damage[:0] = [flaw for flaw in flaws if (flaw.cause, flaw.file, flaw.span) not in pinned]
