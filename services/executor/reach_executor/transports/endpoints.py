"""Agents that the executor calls: one request for each attempt, over gRPC or HTTP."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import cached_property
from typing import TYPE_CHECKING

from agentreach.v1 import agent_pb2
from agentreach.wire.channels import Tls
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import now_ms
from agentreach.wire.limits import MAX_TEXT_CHARS
from reach_executor.core import inputs, messages, reports
from reach_executor.core.fleet import Fleet
from reach_executor.core.task import Attempt, Failure
from reach_executor.engine import Engine
from reach_executor.journal import Journal
from reach_executor.live import Live
from reach_executor.transports.addresses import Addresses, NeverSent
from reach_executor.transports.grpc import GrpcCalls
from reach_server import logs
from reach_server.tokens import SigningKey

if TYPE_CHECKING:
    from reach_executor.transports.http import HttpCalls

# Not the issuer of identities, so that no service takes a dispatch token for one.
DISPATCH_ISSUER = "agent-reach-dispatch"
DISPATCH_TOKEN_S = 300
DOWN_MS = 1_000  # how long an endpoint that could not be reached is left alone
BUSY_MS = 200


class Endpoints:
    def __init__(
        self, engine: Engine, fleet: Fleet, journal: Journal, addresses: Addresses, tls: Tls | None
    ) -> None:
        self._engine = engine
        self._fleet = fleet
        self._journal = journal
        self._addresses = addresses
        self._tls = tls
        self._grpc = GrpcCalls(addresses, tls)
        self._calls: dict[tuple[str, int], asyncio.Task[None]] = {}
        self._used: set[str] = set()
        self.key = SigningKey()

    @cached_property
    def _http(self) -> HttpCalls:
        # aiohttp takes a fifth of a second to import, and many meshes never need it.
        from reach_executor.transports.http import HttpCalls

        return HttpCalls(self._addresses, self._tls)

    def dispatch(self, live: Live, payload_json: str) -> None:
        attempt = live.task.attempt
        assert attempt is not None
        key = (live.task.id, attempt.number)
        self._calls[key] = call = asyncio.create_task(self._attempt(live, attempt, payload_json))
        call.add_done_callback(lambda _: self._calls.pop(key))

    def abort(self, task_id: str, attempt: Attempt) -> None:
        if call := self._calls.get((task_id, attempt.number)):
            call.cancel()

    def close_unused(self) -> None:
        self._grpc.keep_only(self._used)
        self._used = set()

    async def drain(self, timeout_s: float) -> None:
        """No peer can take over a request that is in flight, so give these time to end."""
        if self._calls:
            await asyncio.wait(self._calls.values(), timeout=timeout_s)

    async def _attempt(self, live: Live, attempt: Attempt, payload_json: str) -> None:
        number, apply = attempt.number, self._engine.apply
        try:
            async with aclosing(self._call(live, attempt, payload_json)) as answers:
                async for report in answers:
                    report.sequence = 0
                    happening = reports.to_input(
                        report, number, attempt.output_schema_json, attempt.handling
                    )
                    if isinstance(happening, inputs.NotStarted):
                        self._back_off(attempt, busy=happening.busy)
                    apply(live, happening)
                    if report.WhichOneof("body") in ("output_json", "error", "refusal"):
                        return
                    await self._journal.room()
            apply(live, inputs.Lost(number, "it ended the call without an answer"))
        except NeverSent as error:
            self._back_off(attempt, busy=False)
            apply(live, inputs.NotStarted(number, str(error)))
        except ReachError as error:
            apply(live, inputs.Misbehaved(number, 0, Failure.of(error)))
        except ConnectionError as error:
            apply(live, inputs.Lost(number, str(error)[:MAX_TEXT_CHARS]))
        except Exception:
            logs.exception("dispatch_failed", task_id=live.task.id)
            apply(live, inputs.Lost(number, "the call failed inside the mesh"))

    def _call(
        self, live: Live, attempt: Attempt, payload_json: str
    ) -> AsyncGenerator[agent_pb2.Report]:
        now = now_ms()
        fields = messages.dispatch_fields(live.task, payload_json, now)
        fields["dispatch_token"] = self.key.sign(
            {
                "iss": DISPATCH_ISSUER,
                "aud": attempt.worker[0],
                "sub": fields["caller"],
                "jti": fields["dispatch_token"],
                "exp": now // 1000 + DISPATCH_TOKEN_S,
                **{name: fields[name] for name in ("task_id", "attempt", "skill")},
            }
        )
        self._used.add(attempt.endpoint)
        calls = self._grpc if attempt.endpoint.lower().startswith("grpc") else self._http
        return calls.call(attempt.endpoint, fields, attempt.repeatable)

    def _back_off(self, attempt: Attempt, *, busy: bool) -> None:
        worker = self._fleet[attempt.worker]
        if busy:
            worker.busy_until_ms = now_ms() + BUSY_MS
        else:
            worker.down_until_ms = now_ms() + DOWN_MS
