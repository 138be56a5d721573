"""Asks an OpenAI-compatible endpoint for JSON that fits a schema."""

from dataclasses import dataclass, field
from typing import Any

import aiohttp

from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError

TIMEOUT_S = 120.0
MAX_TOKENS = 2_000


class Unusable(Exception):
    """The model answered, but not with what was asked for. Asking again may help."""


@dataclass(frozen=True)
class Model:
    session: aiohttp.ClientSession
    url: str  # up to and including /v1
    name: str
    api_key: str = field(default="", repr=False)

    async def ask(self, instructions: str, facts: object, schema: object) -> Any:
        """The facts go as JSON in a message of their own, apart from the instructions."""
        request = {
            "model": self.name,
            "max_tokens": MAX_TOKENS,
            "messages": [
                {"role": "system", "content": instructions},
                {"role": "user", "content": jsontext.dumps(facts)},
            ],
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "answer", "schema": schema},
            },
        }
        try:
            content = (await self._post(request))["choices"][0]["message"]["content"]
        except LookupError, TypeError:
            raise _failed("did not answer as a chat completions endpoint does") from None
        try:
            return jsontext.loads(content or "", "answer")
        except ReachError, TypeError:
            raise Unusable("the answer was not JSON, or was cut off") from None

    async def _post(self, request: object) -> Any:
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        try:
            async with self.session.post(
                f"{self.url.rstrip('/')}/chat/completions",
                json=request,
                headers=headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(TIMEOUT_S),
            ) as response:
                if response.status != 200:
                    # Not its text, which can quote the key and goes to every caller.
                    later = response.status == 429 or response.status >= 500
                    raise _failed(f"answered HTTP {response.status}", retryable=later)
                return await response.json(content_type=None)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _failed(f"cannot be reached ({type(error).__name__})") from None
        except ValueError:
            raise _failed("did not answer with JSON") from None


def _failed(what: str, *, retryable: bool = False) -> ReachError:
    return ReachError("MODEL_FAILED", f"the planner's model {what}", retryable=retryable)
