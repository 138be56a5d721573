"""Gathers a remote task's artifacts: streams their text, and makes the output from them."""

import asyncio
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from a2a.types import Artifact, Part, TaskArtifactUpdateEvent

from agent_reach_sdk import AsyncTaskContext, ReachError
from agentreach.v1.agent_pb2 import Report
from agentreach.wire.limits import MIB
from agentreach.wire.transfers import local_name
from reach_agents.chunks import chunks_of
from reach_model.a2a_parts import texts_of, values_of

# They are all held in memory until the task ends.
MAX_ARTIFACT_BYTES = 64 * MIB
MAX_ARTIFACTS = 1000


class Results:
    def __init__(self, ctx: AsyncTaskContext) -> None:
        self._ctx = ctx
        self._artifacts: dict[str, Artifact] = {}
        self._sizes: dict[str, int] = {}
        self._total_bytes = 0
        self._emitted: list[str] = []
        self._file_names: set[str] = set()

    async def update(self, event: TaskArtifactUpdateEvent) -> None:
        artifact = event.artifact
        known = self._artifacts.get(artifact.artifact_id)
        if known is None:
            self._keep(artifact)
            text = _text(artifact)
            await self._emit(f"\n{text}" if text and self._emitted else text)
        elif event.append:
            added = Artifact(parts=artifact.parts).ByteSize()
            self._count(artifact.artifact_id, self._sizes[artifact.artifact_id] + added)
            known.parts.extend(artifact.parts)
            await self._emit(_text(artifact))
        else:
            await self.replace([artifact])

    async def replace(self, artifacts: Iterable[Artifact]) -> None:
        for artifact in artifacts:
            self._keep(artifact)
        text, shown = _joined(self._artifacts.values()), "".join(self._emitted)
        if not text.startswith(shown):
            self._ctx._report(Report(retracted=len(self._emitted)), 0)
            self._emitted, shown = [], ""
        await self._emit(text[len(shown) :])

    async def output(self, last_words: Iterable[Part]) -> dict[str, Any]:
        """The agent's last message counts as one more artifact."""
        said = Artifact(name="message", parts=last_words)
        artifacts = [*self._artifacts.values(), *([said] if said.parts else [])]
        described = [await self._describe(each) for each in artifacts]
        return {
            "text": _joined(self._artifacts.values()) or _text(said),
            "data": next((value for each in described for value in each["data"]), None),
            "artifacts": described,
        }

    def _keep(self, artifact: Artifact) -> None:
        self._count(artifact.artifact_id, artifact.ByteSize())
        self._artifacts[artifact.artifact_id] = artifact

    def _count(self, artifact_id: str, size: int) -> None:
        self._total_bytes += size - self._sizes.get(artifact_id, 0)
        self._sizes[artifact_id] = size
        if self._total_bytes > MAX_ARTIFACT_BYTES:
            raise _too_large(f"{MAX_ARTIFACT_BYTES:,} bytes of artifacts")
        if len(self._sizes) > MAX_ARTIFACTS:
            raise _too_large(f"{MAX_ARTIFACTS:,} artifacts")

    async def _describe(self, artifact: Artifact) -> dict[str, Any]:
        try:
            data = values_of(artifact.parts)
        except ReachError as error:
            problem = error.message.partition(";")[0]
            raise ReachError("INVALID_OUTPUT", f"the agent finished, but {problem}") from None
        return {
            "name": artifact.name or artifact.artifact_id,
            "text": _text(artifact),
            "data": data,
            "files": [await self._attach(part) for part in artifact.parts if part.HasField("raw")],
            "urls": [part.url for part in artifact.parts if part.HasField("url")],
        }

    async def _attach(self, part: Part) -> str:
        name = wanted = local_name(part.filename)
        number = 1
        while name in self._file_names:
            name = f"{(number := number + 1)}-{wanted}"
        self._file_names.add(name)
        with TemporaryDirectory(prefix="reach-") as folder:
            await asyncio.to_thread((path := Path(folder, "file")).write_bytes, part.raw)
            return (await self._ctx.attach(path, name)).name

    async def _emit(self, text: str) -> None:
        for chunk in chunks_of(text):
            self._emitted.append(chunk)
            self._ctx.emit(chunk)
            await self._ctx.drain()


def _too_large(limit: str) -> ReachError:
    message = f"the agent sent more than the limit of {limit}; it may have done its work"
    return ReachError("TOO_LARGE", message)


def _text(artifact: Artifact) -> str:
    return "".join(texts_of(artifact.parts))


def _joined(artifacts: Iterable[Artifact]) -> str:
    return "\n".join(filter(None, map(_text, artifacts)))
