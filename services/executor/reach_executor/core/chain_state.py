"""What a task stores about its part in a chain. Fields may only be added last, with a default."""

from msgspec import Struct


class Effect(Struct, frozen=True, array_like=True, gc=False):
    """A step that succeeded, or a write that may have. Rollback and resume need no more."""

    key: str  # with the keys of the chains around it, as in `outer/inner`
    label: str
    task_id: str
    skill: str
    asked: str  # the digest of the payload that the mappings gave
    payload_json: str
    output_json: str  # "": the outcome is unknown
    ended_at_us: int
    writes: bool
    undo_json: str  # a `Call`, or ""
    unsettled: tuple[int, ...]  # the attempts that may still be running, even if a later one won
    secret_fields: tuple[str, ...]
    # Of a chain that is undone as one: its steps that have such attempts, without their data.
    unsettled_steps: tuple[Effect, ...] = ()

    @property
    def in_doubt(self) -> bool:
        """Whether its outcome waits on an attempt that may still be running."""
        return bool(self.unsettled) and not self.output_json

    @property
    def still_writing(self) -> tuple[Effect, ...]:
        """What must have stopped before it is undone."""
        return (*self.unsettled_steps, self) if self.unsettled else self.unsettled_steps


class Ending(Struct, frozen=True, array_like=True, gc=False):
    """Stored in the last event, like an output."""

    partial_json: str = ""
    effects: tuple[Effect, ...] = ()

    @property
    def size(self) -> int:
        texts = (len(each.payload_json) + len(each.output_json) for each in self.effects)
        return len(self.partial_json) + sum(texts)


class Part(Struct, frozen=True, array_like=True, gc=False):
    # As a step: what tells it from the other children of its chain, and its name for people.
    step: str = ""
    label: str = ""
    # As a chain: its definition, and the defaults that were added to its payload.
    flow_json: str = ""
    defaults_json: str = ""
    inline: bool = False
    # The skill that undoes it, as its provider declared.
    compensate: str = ""
    rollback_id: str = ""


# In place of a definition, for the task that undoes another.
ROLLBACK_FLOW = "rollback"
NO_PART = Part()
