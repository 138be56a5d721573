"""Follows a registry as a service does, and keeps everything that it was told."""

import threading
from contextlib import suppress

import grpc

from agentreach.v1 import registry_pb2
from agentreach.v1.registry_pb2_grpc import RegistryServiceStub
from tests.support.waiting import until

EVERYTHING = ("TOPIC_TRUST", "TOPIC_REPLICAS", "TOPIC_AGENTS", "TOPIC_DOCUMENTS")


class Watch:
    def __init__(self, client, topics=EVERYTHING):
        request = registry_pb2.WatchRequest(topics=topics)
        stub = RegistryServiceStub(client.channel)
        self._call = stub.Watch(request, metadata=client.metadata, wait_for_ready=True)
        self._reader = threading.Thread(target=self._read)
        self.updates = []  # each a whole snapshot or change
        self.entries = {}

    def __enter__(self):
        self._reader.start()
        until(lambda: self.updates)
        return self

    def __exit__(self, *_):
        self._call.cancel()
        self._reader.join()

    @property
    def stale(self):
        return self.updates[-1].stale

    def all(self, field):
        return [getattr(entry, field) for entry in self.entries.values() if entry.HasField(field)]

    def agents(self):
        return {agent.agent_id for agent in self.all("agent")}

    def known(self):
        return {known.skill.name for known in self.all("known_skill")}

    def news(self, text):
        """Every entry and removal whose key holds the text."""
        told = [item for update in self.updates for item in (*update.entries, *update.removals)]
        return [item for item in told if text in item.key]

    def _read(self):
        whole = registry_pb2.WatchResponse()
        with suppress(grpc.RpcError):
            for part in self._call:
                whole.MergeFrom(part)
                if not part.partial:
                    entries = {} if whole.snapshot else dict(self.entries)
                    entries.update((entry.key, entry) for entry in whole.entries)
                    for removal in whole.removals:
                        entries.pop(removal.key, None)
                    self.updates.append(whole)
                    self.entries, whole = entries, registry_pb2.WatchResponse()
