"""Numbers the catalogue's declarations for the index, and says which a caller may see. Pure."""

from array import array
from collections.abc import Iterable
from itertools import count

from reach_model.documents import Route
from reach_model.identity import Caller
from reach_model.patterns import matches
from reach_router.catalogue import Catalogue, Impact
from reach_router.planner import Planner

# Each costs about 40 bytes for every skill that it may see.
REMEMBERED_CALLERS = 256


class Slots:
    """A slot for each declaration, since a caller may see one provider's text and not another's."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._by_name: dict[str, list[int]] = {}
        self._free: list[int] = []
        self._unused = count()
        self._updates: dict[int, bytes | None] = {}
        self.stale = set(catalogue.supplies)

    def of(self, name: str) -> list[int]:
        """In the order of the skill's declarations."""
        if name in self.stale:
            self.stale.remove(name)
            self._renew(name)
        return self._by_name.get(name, [])

    def renew_some(self, limit: int) -> None:
        for _ in range(min(limit, len(self.stale))):
            self._renew(self.stale.pop())

    def take_updates(self) -> dict[int, bytes | None]:
        updates, self._updates = self._updates, {}
        return updates

    def _renew(self, name: str) -> None:
        supply = self._catalogue.supplies.get(name)
        declarations = supply.declarations if supply else []
        slots = self._by_name.pop(name, [])
        while len(slots) > len(declarations):
            self._free.append(slots.pop())
            self._updates[self._free[-1]] = None
        while len(slots) < len(declarations):
            slots.append(self._free.pop() if self._free else next(self._unused))
        for slot, skill in zip(slots, declarations, strict=True):
            self._updates[slot] = skill.SerializeToString()
        if slots:
            self._by_name[name] = slots


class Sight:
    """The slots that one caller may see. True once nothing is `stale`."""

    def __init__(self, caller: Caller, operator: Caller | None) -> None:
        self.caller = caller
        self._operator = operator
        self._slots: dict[str, int] = {}
        self._packed: bytes | None = None
        self._unchecked: list[str] = []
        self._changed: set[str] = set()
        self._check_all = True

    @property
    def stale(self) -> bool:
        return bool(self._check_all or self._unchecked or self._changed)

    @property
    def packed(self) -> bytes:
        if self._packed is None:
            self._packed = array("i", self._slots.values()).tobytes()
        return self._packed

    def notify(self, names: Iterable[str], routes: Iterable[Route], limit: int) -> None:
        """With more than `limit` names to check again, it starts afresh instead."""
        if self._check_all:
            return
        self._changed.update(names)
        for route in routes:
            if matches(route.source, self.caller.subject):
                self._check_all |= any("*" in target for target in route.targets)
                self._changed.update(route.targets)
        self._check_all |= len(self._changed) > limit

    def check_some(self, catalogue: Catalogue, slots: Slots, limit: int) -> None:
        if self._check_all:
            self._check_all, self._changed, self._slots = False, set(), {}
            self._unchecked = list(catalogue.supplies)
        elif not self._unchecked:
            self._unchecked, self._changed = list(self._changed), set()
        self._packed = None
        planner = Planner(catalogue, self.caller, self._operator)
        for name in self._unchecked[-limit:]:
            if (position := planner.listed_declaration(name)) is None:
                self._slots.pop(name, None)
            else:
                self._slots[name] = slots.of(name)[position]
        del self._unchecked[-limit:]


class Sights:
    """Those of the callers who searched last."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._recent: dict[object, Sight] = {}

    def of(self, caller: Caller, operator: Caller | None) -> Sight:
        key = (caller.subject, caller.kind, caller.roles, operator and operator.owned)
        sight = self._recent.pop(key) if key in self._recent else Sight(caller, operator)
        self._recent[key] = sight
        if len(self._recent) > REMEMBERED_CALLERS:
            del self._recent[next(iter(self._recent))]
        return sight

    def notify(self, impact: Impact) -> None:
        routes = [rule for rule in impact.rules if isinstance(rule, Route)]
        if impact.names or routes:
            for sight in self._recent.values():
                sight.notify(impact.names, routes, len(self._catalogue.supplies))
