"""Every endpoint that needs a token. Each is one RPC, made as the caller."""

from typing import Any

from agentreach.v1 import audit_pb2 as audit
from agentreach.v1 import executor_pb2 as executor
from agentreach.v1 import files_pb2, replica_pb2, trace_pb2
from agentreach.v1 import registry_pb2 as registry
from agentreach.v1 import router_pb2 as router
from reach_gateway.rest import agents, documents, files, tasks, trail
from reach_gateway.rest.endpoint import Endpoint
from reach_model.plain import plain, plain_preview

DEFAULT_WAIT_MS = 5_000
VERIFY_TIMEOUT_S = 3600.0  # it reads every record
INSTANCE = "/v1/agents/{agent_id:path}/instances/{instance_id}"


def _header(name: str, description: str) -> dict[str, Any]:
    return {"name": name, "in": "header", "description": description, "schema": {"type": "string"}}


def _query(name: str, *, required: bool = False) -> dict[str, Any]:
    return {"name": name, "in": "query", "required": required, "schema": {"type": "string"}}


def _text(*media_types: str) -> dict[str, Any]:
    return {"content": {each: {"schema": {"type": "string"}} for each in media_types}}


def _flat(listing: router.SkillListing) -> dict[str, Any]:
    """As `reach get skills --json` gives it."""
    fields = plain(listing)
    return {**fields.pop("skill"), **fields}


def _skills(page: router.ListSkillsResponse) -> dict[str, Any]:
    return {
        "skills": [_flat(each) for each in page.skills],
        "next_page_token": page.next_page_token,
    }


ENDPOINTS = {
    "Tasks": [
        Endpoint(
            "POST",
            "/v1/tasks",
            "Call a skill. 200 if the task ended within wait_ms, else 202",
            executor.SubmitRequest,
            "task",
            serve=tasks.submit,
            defaults={"wait_ms": DEFAULT_WAIT_MS},
            documented={
                "parameters": [
                    _header("Idempotency-Key", "The same key gives the same task."),
                    _header("traceparent", "A W3C trace to join."),
                ],
                "statuses": (200, 202),
            },
        ),
        Endpoint("GET", "/v1/tasks", "List tasks, newest first", executor.ListTasksRequest),
        Endpoint("GET", "/v1/tasks/{task_id}", "Get a task", executor.GetTaskRequest, "task"),
        Endpoint(
            "GET",
            "/v1/tasks/{task_id}/events",
            "Follow a task as server-sent events, each of which holds an Event",
            executor.WatchTaskRequest,
            serve=tasks.events,
            documented={
                "parameters": [_header("Last-Event-ID", "Resume after this event.")],
                "answer": _text("text/event-stream"),
            },
        ),
        Endpoint(
            "POST",
            "/v1/tasks/{task_id}/cancel",
            "Cancel a task",
            executor.CancelTaskRequest,
            "task",
        ),
        Endpoint(
            "POST", "/v1/tasks/{task_id}/reply", "Answer a question", executor.AnswerRequest, "task"
        ),
        *(
            Endpoint(
                "POST",
                f"/v1/tasks/{{task_id}}/{verdict}",
                f"{verdict.title()} a task that waits for a person",
                executor.DecideRequest,
                "task",
                fixed={"approve": verdict == "approve"},
            )
            for verdict in ("approve", "reject")
        ),
        Endpoint("GET", "/v1/approvals", "List open approvals", executor.ListApprovalsRequest),
        Endpoint("GET", "/v1/traces/{id}", "Get the spans of a trace", trace_pb2.GetTraceRequest),
    ],
    "Files": [
        Endpoint(
            "POST",
            "/v1/files",
            "Upload the body as a file, to pass in a task's `files`",
            files_pb2.UploadRequest,
            "file",
            serve=files.upload,
            left_out=("file", "data", "sha256"),
            documented={
                "parameters": [_query("name", required=True)],
                "requestBody": _text("application/octet-stream"),
            },
        ),
        Endpoint(
            "GET",
            "/v1/files/{file_id}",
            "Download a file, given the fields of its reference",
            files_pb2.DownloadRequest,
            serve=files.download,
            left_out=("offset",),
            documented={
                "parameters": [_query("sha256", required=True), _query("name"), _query("size")],
                "answer": _text("application/octet-stream"),
            },
        ),
    ],
    "Skills": [
        Endpoint(
            "GET",
            "/v1/skills",
            "List the skills that the caller may use",
            router.ListSkillsRequest,
            show=_skills,
        ),
        Endpoint("POST", "/v1/skills/search", "Search skills by meaning", router.SearchRequest),
        Endpoint(
            "GET",
            "/v1/skills/{name:path}",
            "Get a skill's manifest",
            router.DescribeSkillRequest,
            "listing",
            show=_flat,
        ),
        Endpoint(
            "POST",
            "/v1/route/preview",
            "Explain a call without making it",
            router.PreviewRequest,
            show=plain_preview,
        ),
    ],
    "Agents": [
        Endpoint(
            "POST",
            "/v1/agents",
            "Register an agent that has an endpoint",
            registry.RegisterRequest,
            serve=agents.register,
        ),
        Endpoint("POST", f"{INSTANCE}/heartbeat", "Renew its lease", registry.HeartbeatRequest),
        Endpoint("DELETE", INSTANCE, "Deregister it", registry.DeregisterRequest),
        Endpoint("GET", "/v1/agents", "List agents", registry.ListAgentsRequest),
        Endpoint(
            "POST",
            "/v1/agents/{agent_id:path}/drain",
            "Take an agent out of rotation, or put it back",
            registry.DrainRequest,
        ),
    ],
    "Documents": [
        Endpoint("GET", "/v1/documents", "List documents", registry.ListDocumentsRequest),
        Endpoint(
            "POST",
            "/v1/documents",
            "Apply documents, all or none, written as for `reach apply`",
            registry.ApplyRequest,
            serve=documents.apply,
            left_out=("documents",),
            documented={"requestBody": _text("application/yaml", "application/json")},
        ),
        Endpoint(
            "DELETE",
            "/v1/documents/{kind}/{name:path}",
            "Delete a document",
            registry.DeleteDocumentRequest,
        ),
    ],
    "Audit": [
        Endpoint("GET", "/v1/audit", "Find audit records, newest first", audit.QueryRequest),
        Endpoint(
            "GET",
            "/v1/audit/verify",
            "Check the whole chain",
            audit.VerifyRequest,
            timeout_s=VERIFY_TIMEOUT_S,
        ),
        Endpoint(
            "GET",
            "/v1/audit/export",
            "Export the whole chain, as `reach audit export` does",
            audit.ExportRequest,
            serve=trail.export,
            documented={"answer": _text("application/x-ndjson")},
        ),
    ],
    "The mesh": [
        Endpoint(
            "GET", "/v1/mesh", "Who the caller is, and the replicas", registry.DiscoverRequest
        ),
        Endpoint(
            "GET",
            "/v1/mesh/replicas/{replica_id}",
            "What is wrong with a replica",
            replica_pb2.CheckReplicaRequest,
        ),
        Endpoint("POST", "/v1/tokens", "Issue a token", registry.IssueTokenRequest),
        Endpoint("POST", "/v1/tokens/revoke", "Revoke tokens", registry.RevokeTokenRequest),
    ],
}
