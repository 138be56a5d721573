"""Agents that take a POST and answer with JSON or server-sent events."""

import json
import socket
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from urllib.parse import quote

import aiohttp
import msgspec
from aiohttp.abc import AbstractResolver, ResolveResult

from agentreach.v1 import agent_pb2, common_pb2
from agentreach.wire.channels import Tls
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import KIB, MAX_PAYLOAD_BYTES, MAX_TEXT_CHARS
from reach_executor.core.messages import Fields
from reach_executor.transports.addresses import Addresses, NeverSent
from reach_model.endpoints import parse
from reach_model.plain import plain

CONNECT_TIMEOUT_S = 3.0
# Common servers refuse longer header lines. Without its checkpoint an attempt starts afresh.
MAX_HEADER_CHARS = 7 * KIB
_TEXT_HEADERS = {
    "task_id": "Reach-Task-Id",
    "attempt": "Reach-Attempt",
    "skill": "Reach-Skill",
    "version": "Reach-Version",
    "caller": "Reach-Caller",
    "caller_kind": "Reach-Caller-Kind",
    "origin": "Reach-Origin",
    "session_id": "Reach-Session-Id",
    "timeout_ms": "Reach-Timeout-Ms",
    "dispatch_token": "Reach-Dispatch-Token",
    "traceparent": "traceparent",
}


class _Progress(msgspec.Struct):
    fraction: float = 0
    message: str = ""


class _Error(msgspec.Struct):
    message: str
    reason: str = ""
    retryable: bool = False


class _CheckedResolver(AbstractResolver):
    def __init__(self, addresses: Addresses) -> None:
        self._addresses = addresses

    async def resolve(self, host: str, port: int = 0, family: int = 0) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=ip,
                port=port,
                family=socket.AF_INET6 if ":" in ip else socket.AF_INET,
                proto=0,
                flags=socket.AI_NUMERICHOST,
            )
            for ip in await self._addresses.resolve(host, port)
        ]

    async def close(self) -> None:
        """There is nothing to release."""


class HttpCalls:
    def __init__(self, addresses: Addresses, tls: Tls | None) -> None:
        self._addresses = addresses
        context = ssl.create_default_context()
        if tls and tls.ca_file:
            context.load_verify_locations(tls.ca_file)
        if tls and tls.cert_file:
            context.load_cert_chain(tls.cert_file, tls.key_file)
        # A write gets a new connection. On a kept one that the server has just closed, a failure
        # would leave its outcome unknown though it never arrived.
        self._sessions = {
            repeatable: aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(
                    limit=0,
                    ssl=context,
                    resolver=_CheckedResolver(addresses),
                    use_dns_cache=False,
                    force_close=not repeatable,
                ),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S),
            )
            for repeatable in (True, False)
        }

    async def call(
        self, endpoint: str, dispatch: Fields, repeatable: bool
    ) -> AsyncGenerator[agent_pb2.Report]:
        target = parse(endpoint)
        # aiohttp does not ask its resolver about a host that looks like an address.
        await self._addresses.resolve(target.host, target.port)
        try:
            async with self._sessions[repeatable].post(
                endpoint,
                data=aiohttp.BytesPayload(dispatch["payload_json"].encode()),
                headers=_headers(dispatch),
                allow_redirects=False,
            ) as response:
                if response.ok and response.content_type == "text/event-stream":
                    async for name, data in _events(response.content):
                        if report := _event_report(name, data):
                            yield report
                else:
                    yield _final_report(response.status, await _body(response.content))
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise NeverSent(f"does not accept connections: {_cause(error)}") from None
        except aiohttp.ClientError as error:
            raise ConnectionError(_cause(error)) from None
        except (UnicodeDecodeError, msgspec.DecodeError) as error:
            raise ReachError("INVALID_OUTPUT", f"the answer cannot be read: {error}") from None


def _cause(error: aiohttp.ClientError) -> str:
    """Without the URL, which may hold a credential and is not the caller's to see."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted"
    return getattr(error, "strerror", None) or type(error).__name__


def _headers(dispatch: Fields) -> dict[str, str]:
    headers = {
        header: quote(str(dispatch[field]), safe="/:@+")
        for field, header in _TEXT_HEADERS.items()
        if field in dispatch
    }
    headers["Content-Type"] = "application/json"
    headers["Accept"] = "application/json, text/event-stream"
    headers["Idempotency-Key"] = dispatch["task_id"]
    headers["Reach-Context"] = _ascii_json(dispatch.get("context_json", "{}"))
    checkpoint = _ascii_json(dispatch.get("checkpoint_json", "null"))
    if checkpoint != "null" and len(checkpoint) <= MAX_HEADER_CHARS:
        headers["Reach-Checkpoint"] = checkpoint
    if "history" in dispatch:
        headers["Reach-History"] = _latest_that_fit(dispatch["history"])
    if dispatch.get("files"):
        headers["Reach-Files"] = json.dumps(list(map(plain, dispatch["files"])))
    return headers


def _latest_that_fit(history: list[Fields]) -> str:
    turns: list[str] = []
    for turn in reversed(history):
        text = _ascii_json(f'{{"payload":{turn["payload_json"]},"output":{turn["output_json"]}}}')
        if sum(map(len, turns)) + len(text) > MAX_HEADER_CHARS:
            break
        turns.insert(0, text)
    return f"[{','.join(turns)}]"


def _ascii_json(text: str) -> str:
    return json.dumps(json.loads(text), separators=(",", ":")).replace("\x7f", "\\u007f")


def _too_large() -> ReachError:
    return ReachError("TOO_LARGE", f"the answer is over the limit of {MAX_PAYLOAD_BYTES:,} bytes")


async def _body(content: aiohttp.StreamReader) -> bytearray:
    body = bytearray()
    async for piece in content.iter_any():
        body += piece
        if len(body) > MAX_PAYLOAD_BYTES:
            raise _too_large()
    return body


def _final_report(status: int, body: bytearray) -> agent_pb2.Report:
    if 200 <= status < 300:
        return agent_pb2.Report(output_json=body.decode("utf-8-sig"))
    if status == 429:
        return agent_pb2.Report(refusal=agent_pb2.REFUSAL_BUSY)
    if 300 <= status < 400:
        raise ReachError("INVALID_OUTPUT", f"HTTP {status}: redirects are not followed")
    text = body[: 4 * MAX_TEXT_CHARS].decode(errors="replace")
    if status >= 500:
        raise ConnectionError(f"HTTP {status}: {text[:200]}")
    return agent_pb2.Report(error=_error(text, f"HTTP {status}: "))


def _error(text: str, prefix: str = "") -> common_pb2.Error:
    try:
        error = msgspec.json.decode(text, type=_Error)
    except msgspec.DecodeError:
        return common_pb2.Error(message=prefix + text)
    return common_pb2.Error(reason=error.reason, message=error.message, retryable=error.retryable)


def _event_report(name: str, data: str) -> agent_pb2.Report | None:
    if name == "progress":
        progress = msgspec.json.decode(data, type=_Progress)
        return agent_pb2.Report(progress=agent_pb2.Progress(**msgspec.structs.asdict(progress)))
    if name == "chunk":
        return agent_pb2.Report(chunk=data)
    if name == "checkpoint":
        return agent_pb2.Report(checkpoint_json=data)
    if name == "output":
        return agent_pb2.Report(output_json=data)
    return agent_pb2.Report(error=_error(data)) if name == "error" else None


async def _events(content: aiohttp.StreamReader) -> AsyncIterator[tuple[str, str]]:
    name, size = "", 0
    data: list[str] = []
    async for line in _lines(content):
        field, _, value = line.partition(":")
        if field == "event":
            name = value.strip()
        elif field == "data":
            data.append(value.removeprefix(" "))
            if (size := size + len(value) + 1) > MAX_PAYLOAD_BYTES + KIB:
                raise _too_large()
        elif not line:
            if data:
                yield name, "\n".join(data)
            name, size, data = "", 0, []


async def _lines(content: aiohttp.StreamReader) -> AsyncIterator[str]:
    pending = bytearray()
    async for piece in content.iter_any():
        *ends, rest = piece.split(b"\n")
        for end in ends:
            yield (pending + end).decode("utf-8-sig").removesuffix("\r")
            pending.clear()
        pending += rest
        if len(pending) > MAX_PAYLOAD_BYTES + KIB:
            raise _too_large()
