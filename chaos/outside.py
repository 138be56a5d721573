"""Puts the SDK of this process outside the mesh's network."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import grpc

from agentreach.wire.channels import open_channel
from chaos.proxy import LOOPBACK


@contextmanager
def reaching_only(door: str) -> Iterator[None]:
    """Every other address leads to a closed port, though the services still reach each other."""
    with socket.socket() as never_listening:
        never_listening.bind((LOOPBACK, 0))
        closed = f"{LOOPBACK}:{never_listening.getsockname()[1]}"

        def dial(address: str, *rest: Any) -> grpc.aio.Channel:
            return open_channel(address if address == door else closed, *rest)

        with patch("agent_reach_sdk._link.open_channel", dial):
            yield
