"""How a route splits calls between versions."""

from hashlib import blake2b

from reach_model.documents import Route
from reach_model.versions import in_range


def share_of(version: str, route: Route) -> str | None:
    """The range in a route's split that a version counts under: its own, else the lightest."""
    if version in route.versions:
        return version
    holding = (wanted for wanted in route.versions if in_range(version, wanted))
    return min(holding, key=route.versions.__getitem__, default=None)


def rank(route: Route, caller: str, roll: float) -> dict[str | None, int]:
    """Ranks the ranges of a split: the one that the roll picks, then the others by weight."""
    weights = route.versions
    if route.sticky:
        digest = blake2b(f"{route.name}\0{caller}".encode(), digest_size=4).digest()
        roll = int.from_bytes(digest) / 2**32
    point = roll * sum(weights.values())
    # In a fixed order, so that raising a weight moves sticky callers one way only.
    for chosen in sorted(weights):
        point -= weights[chosen]
        if point < 0:
            break
    ranked = sorted(weights, key=lambda wanted: (wanted != chosen, -weights[wanted], wanted))
    return {wanted: tier for tier, wanted in enumerate(ranked)}
