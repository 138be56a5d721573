"""Agents on the generated stubs alone, which a test steps by hand."""

import json
import queue
import ssl
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc

from agentreach.v1 import agent_pb2, agent_pb2_grpc, executor_pb2, executor_pb2_grpc
from agentreach.wire.channels import CLIENT_OPTIONS, bearer


class Link:
    """One Attach stream. What the executor sends is queued by field."""

    def __init__(self, address, token, instance_id):
        self._channel = grpc.insecure_channel(address, CLIENT_OPTIONS)
        self._outgoing = queue.Queue()
        self._sent = Counter()
        self._welcomed = threading.Event()
        self.received = {
            name: queue.Queue() for name in ("acks", "dispatches", "recalls", "cancels")
        }
        self.send(instance_id=instance_id)
        stub = executor_pb2_grpc.ExecutorServiceStub(self._channel)
        self._call = stub.Attach(iter(self._outgoing.get, None), metadata=bearer(token))
        self._reader = threading.Thread(target=self._read)
        self._reader.start()
        assert self._welcomed.wait(30)

    def _read(self):
        with suppress(grpc.RpcError):
            for response in self._call:
                self._welcomed.set()
                for name, items in self.received.items():
                    for item in getattr(response, name):
                        items.put(item)

    def send(self, **fields):
        self._outgoing.put(executor_pb2.AttachRequest(**fields))

    def next(self, field="dispatches", timeout=30):
        return self.received[field].get(timeout=timeout)

    def idle(self, field="dispatches"):
        return self.received[field].empty()

    def report(self, attempt, sequence=None, **body):
        key = (attempt.task_id, attempt.attempt)
        if sequence is None and not {"refusal", "running"} & body.keys():
            self._sent[key] = sequence = self._sent[key] + 1
        self.send(reports=[{"task_id": key[0], "attempt": key[1], "sequence": sequence, **body}])

    def finish(self, attempt, output=None, sequence=None):
        self.report(attempt, sequence, output_json=json.dumps(output))

    def hang_up(self):
        self._call.cancel()
        self._outgoing.put(None)
        self._reader.join()
        self._channel.close()


@contextmanager
def grpc_endpoint(execute, tls=None):
    """`execute(dispatch, context)` yields the fields of each report."""

    class Servicer(agent_pb2_grpc.AgentServiceServicer):
        def Execute(self, request, context):  # noqa: N802
            for body in execute(request.dispatch, context):
                yield agent_pb2.ExecuteResponse(report=body)

    with ThreadPoolExecutor(32) as threads:
        server = grpc.server(threads)
        agent_pb2_grpc.add_AgentServiceServicer_to_server(Servicer(), server)
        if tls:
            ca, key, certificate = tls.read()
            mutual = grpc.ssl_server_credentials([(key, certificate)], ca, True)
            port = server.add_secure_port("127.0.0.1:0", mutual)
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"{'grpcs' if tls else 'grpc'}://127.0.0.1:{port}"
        finally:
            server.stop(0).wait()


@contextmanager
def http_endpoint(respond, tls=None):
    """`respond(headers, body)` returns a status, a body and optionally headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = self.rfile.read(int(self.headers["Content-Length"]))
            status, body, *headers = respond(self.headers, request)
            self.send_response(status)
            for name, value in (headers[0] if headers else {}).items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(body.encode() if isinstance(body, str) else body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            mutual = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tls.ca_file)
            mutual.load_cert_chain(tls.cert_file, tls.key_file)
            mutual.verify_mode = ssl.CERT_REQUIRED
            server.socket = mutual.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/run"
        finally:
            server.shutdown()
