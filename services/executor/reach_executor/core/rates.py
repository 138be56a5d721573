"""Rate limits, per skill and per caller."""

from dataclasses import dataclass, field
from math import ceil

from agentreach.wire.errors import ReachError
from reach_model.skills import whole_skill

ACTIVE_FOR_MS = 2_000  # a caller keeps its share of a skill's rate this long after a call


@dataclass(slots=True)
class _Bucket:
    """Holds one second's worth of calls, and at least one."""

    level: float = float("inf")
    filled_at_ms: int = 0
    full_at_ms: float = 0

    def fill(self, rate: float, now_ms: int) -> None:
        gained = max(0, now_ms - self.filled_at_ms) * rate / 1000
        self.level, self.filled_at_ms = min(max(rate, 1.0), self.level + gained), now_ms
        self.full_at_ms = now_ms + 1000 / min(rate, 1.0)

    def wait_ms(self, rate: float) -> int:
        return max(0, ceil((1 - self.level) * 1000 / rate))


@dataclass(slots=True)
class _SkillLimit:
    total: _Bucket = field(default_factory=_Bucket)
    shares: dict[str, _Bucket] = field(default_factory=dict)


class RateLimits:
    def __init__(self) -> None:
        self.replicas = 1  # each enforces an equal part of every limit
        # By skill and rate, so that an operation with a rate of its own is counted apart.
        self._skills: dict[tuple[str, float], _SkillLimit] = {}
        self._callers: dict[tuple[str, str], _Bucket] = {}

    def take(
        self, caller: str, skill: str, skill_rate: float, rule: str, caller_rate: float, now_ms: int
    ) -> None:
        """Counts one call, or raises RATE_LIMITED and counts nothing. A rate of 0 is no limit."""
        own = None
        if caller_rate:
            rate = caller_rate / self.replicas
            own = self._callers.setdefault((caller, rule), _Bucket())
            own.fill(rate, now_ms)
            if wait_ms := own.wait_ms(rate):
                raise _limited(f"route {rule!r} allows each caller", caller_rate, wait_ms)
        if skill_rate and (wait_ms := self._share(caller, skill, skill_rate, now_ms)):
            raise _limited(f"skill {whole_skill(skill)!r} allows", skill_rate, wait_ms)
        if own:
            own.level -= 1

    def forget_idle(self, now_ms: int) -> None:
        self._callers = {key: own for key, own in self._callers.items() if own.full_at_ms > now_ms}
        self._skills = {
            key: limit
            for key, limit in self._skills.items()
            if limit.total.full_at_ms + ACTIVE_FOR_MS > now_ms
        }
        for limit in self._skills.values():
            limit.shares = {
                caller: share
                for caller, share in limit.shares.items()
                if share.filled_at_ms + ACTIVE_FOR_MS > now_ms
            }

    def _share(self, caller: str, skill: str, whole_rate: float, now_ms: int) -> int:
        """Past its equal share a caller leaves half the bucket, so a flood starves nobody."""
        rate = whole_rate / self.replicas
        limit = self._skills.setdefault((whole_skill(skill), whole_rate), _SkillLimit())
        share = limit.shares.setdefault(caller, _Bucket())
        share_rate = rate / len(limit.shares)
        limit.total.fill(rate, now_ms)
        share.fill(share_rate, now_ms)
        if wait_ms := limit.total.wait_ms(rate):
            return wait_ms
        if share.level >= 1:
            share.level -= 1
        elif limit.total.level - 1 < rate / 2:
            return share.wait_ms(share_rate)
        limit.total.level -= 1
        return 0


def _limited(who: str, rate: float, wait_ms: int) -> ReachError:
    message = f"{who} {rate:g} calls a second; try again in {wait_ms} ms"
    return ReachError("RATE_LIMITED", message, retryable=True, retry_after_ms=wait_ms)
