"""Compact letters: two means share a letter exactly when their difference is not significant."""

from collections.abc import Iterable, Sequence
from string import ascii_letters

from jaxmix.errors import SizeLimitError

_MOST_GROUPS_ON_THE_WAY = 1000


def compact_letters(size: int, different: Iterable[Sequence[int]]) -> list[str]:
    """Piepho's (2004) insert-and-absorb method, for means in the order in which the letters should run."""
    unlike = [0] * size
    for one, other in different:
        unlike[min(one, other)] |= 1 << max(one, other)
    groups = {(1 << size) - 1}
    for mean, others in enumerate(unlike):
        split = {group for group in groups if group >> mean & 1 and group & others}
        parts = {group & ~lost for group in split for lost in (1 << mean, others)}
        groups = (groups - split) | parts
        groups -= {part for part in parts if any(part != group and part & group == part for group in groups)}
        if len(groups) > _MOST_GROUPS_ON_THE_WAY:
            break
    if len(groups) > len(ascii_letters):
        raise SizeLimitError(f"These means need more than {len(ascii_letters)} letters. Report their contrasts.")
    members = sorted([mean for mean in range(size) if group >> mean & 1] for group in groups)
    return [
        "".join(letter for letter, own in zip(ascii_letters, members, strict=False) if mean in own)
        for mean in range(size)
    ]
