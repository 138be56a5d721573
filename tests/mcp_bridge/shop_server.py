"""An MCP server on stdio that misbehaves as an SDK would not. It notes calls in the given file."""

import json
import os
import sys
import time

ANYTHING = {"type": "object"}
TOOLS = {
    "mirror": {"annotations": {"readOnlyHint": True}},
    "environment": {"annotations": {"readOnlyHint": True}},
    "crash_once": {"annotations": {"readOnlyHint": True}},
    "crash_once_overruled": {"annotations": {"readOnlyHint": True}},
    "crash_once_writing": {},
    "hang": {"annotations": {"idempotentHint": True}},
    "swap": {},
    "no_schema": {"inputSchema": None},
    "broken_schema": {"inputSchema": ANYTHING | {"$ref": "#/nowhere"}},
}


def note(line):
    with open(sys.argv[1], "a+") as journal:  # noqa: PTH123
        journal.write(f"{line}\n")
        journal.seek(0)
        return journal.read().split("\n").count(line)


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(name, arguments, meta):
    times = note(name)
    if name.startswith("crash_once") and times == 1:
        os._exit(1)
    if name == "hang":
        step = {"progressToken": meta["progressToken"], "progress": 1, "total": 4, "message": "hm"}
        return send(method="notifications/progress", params=step)
    if name == "swap":
        TOOLS[arguments["new"]] = TOOLS.pop(arguments["old"], {})
        send(method="notifications/tools/list_changed")
    if name == "mirror":
        return arguments["ctx"]
    said = json.dumps(dict(os.environ)) if name == "environment" else f"call {times}"
    return {"content": [{"type": "text", "text": said}]}


print("a banner that is not JSON", flush=True)
for line in sys.stdin:
    message = json.loads(line)
    method, params, result = message["method"], message.get("params", {}), None
    if method == "initialize":
        result = {
            "protocolVersion": "2025-11-25",
            "capabilities": {"tools": {"listChanged": True}},
            "serverInfo": {"name": "shop", "version": "1"},
        }
    elif method == "tools/list":
        listed = [{"name": name, "inputSchema": ANYTHING} | more for name, more in TOOLS.items()]
        first = {"tools": listed[:2], "nextCursor": "rest"}
        result = {"tools": listed[2:]} if params.get("cursor") else first
    elif method == "tools/call":
        result = call(params["name"], params["arguments"], params["_meta"])
    elif method == "notifications/cancelled":
        note("cancelled")
    elif "id" in message:
        send(id=message["id"], error={"code": -32601, "message": "unknown method"})
    if result is not None:
        send(id=message["id"], result=result)
time.sleep(300)  # The end of its input does not stop it.
