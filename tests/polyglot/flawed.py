"""An agent on the stubs alone: `flawed.py TRANSPORT SKILL FLAW`. The flaw may be `none`."""

import json
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from agentreach.wire.errors import ReachError
from tests.support.agents import Link, grpc_endpoint
from tests.support.client import Client

TRANSPORT, SKILL, FLAW = sys.argv[1:]
ADDRESS, TOKEN = os.environ["REACH_ADDRESS"], os.environ["REACH_TOKEN"]
running = set()


def count(payload_json, timeout_ms, wanted):
    to = json.loads(payload_json)["to"]
    if to < 1 and FLAW == "errors":
        raise ValueError("cannot count to that")
    if to < 1 or (FLAW == "deadline" and timeout_ms < 60_000):
        yield {"error": {"message": "cannot count to that"}}
        return
    for n in range(to):
        time.sleep(0.1)
        if not wanted() and FLAW != "cancel":
            return
        if FLAW != "progress":
            yield {"progress": {"fraction": n / to}}
    yield {"output_json": str(to)}


def execute(dispatch, context):
    running.add(dispatch.task_id)
    context.add_callback(lambda: running.discard(dispatch.task_id))
    return count(dispatch.payload_json, dispatch.timeout_ms, context.is_active)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        running.add(self)
        payload = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        reports = count(payload, int(self.headers["Reach-Timeout-Ms"]), lambda: True)
        try:
            for report in list(reports) if FLAW == "buffering" else reports:
                [(name, value)] = report.items()
                data = value if name == "output_json" else json.dumps(value)
                self.wfile.write(f"event: {name.removesuffix('_json')}\ndata: {data}\n\n".encode())
        finally:
            running.discard(self)


def in_background(job, *arguments):
    threading.Thread(target=job, args=arguments, daemon=True).start()


def attach():
    link, cancelled = Link(ADDRESS, TOKEN, SKILL), set()

    def run(dispatch):
        task_id = dispatch.task_id
        running.add(task_id)
        for body in count(
            dispatch.payload_json, dispatch.timeout_ms, lambda: task_id not in cancelled
        ):
            link.report(dispatch, **body)
        running.discard(task_id)

    def each(field, handle):
        while True:
            in_background(handle, link.next(field, None))

    in_background(each, "dispatches", run)
    in_background(each, "cancels", lambda cancel: cancelled.add(cancel.task_id))
    return ""


def listen(stack):
    if TRANSPORT == "grpc":
        return stack.enter_context(grpc_endpoint(execute))
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    in_background(server.serve_forever)
    return f"http://127.0.0.1:{server.server_port}/"


def main(stack):
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    mesh = Client(ADDRESS, TOKEN)
    agent = {
        "instance_id": SKILL,
        "endpoint": attach() if TRANSPORT == "attached" else listen(stack),
        "heartbeat_interval_ms": 500 if FLAW == "heartbeat" else 0,
        "skills": [{"name": SKILL, "scope": "SCOPE_READ_ONLY"}],
    }
    if FLAW == "registration":
        agent["endpoint"] = agent["endpoint"].removeprefix("grpc://")
    interval_s = mesh.Register(agent=agent).heartbeat_interval_ms / 1000
    while not stopping.wait(None if FLAW == "heartbeat" else interval_s):
        try:
            mesh.Heartbeat(instance_id=SKILL)
        except ReachError:
            if FLAW != "lease":
                mesh.Register(agent=agent)
    if FLAW != "shutdown":
        mesh.Deregister(instance_id=SKILL)
    while running and FLAW != "drain":
        time.sleep(0.05)
    os._exit(0)


with ExitStack() as resources:
    main(resources)
