"""Who may read and pass on a file, through the generated stubs."""

import hashlib
import json

import grpc
import pytest

from agentreach.v1.files_pb2 import UploadRequest
from agentreach.v1.files_pb2_grpc import FileServiceStub
from tests.support.agents import http_endpoint
from tests.support.client import refused
from tests.support.files import upload
from tests.support.stage import name


def read(client, file, **fields):
    chunks = client.Download(task_id=file.task_id, file_id=file.file_id, **fields)
    return b"".join(chunk.data for chunk in chunks)


def test_knowing_a_reference_is_not_enough_to_read_or_pass_on_a_file(stage):
    stage.allow()
    link, stranger = stage.attach(), stage.client(name("stranger"))
    uploaded = upload(stage.caller, b"private")
    [passed] = stage.submit(files=[uploaded]).input_files
    dispatch = link.next()
    own_task = stage.submit(by=stranger)
    misplaced = type(passed)(task_id=own_task.task_id, file_id=passed.file_id)
    misplaced.name, misplaced.size, misplaced.sha256 = "x", passed.size, passed.sha256
    for reference in (uploaded, passed, misplaced):
        with refused("NOT_FOUND"):
            read(stranger, reference)
        with refused("NOT_FOUND"):
            stage.submit(by=stranger, files=[reference])
    with refused("NOT_FOUND"):
        link.agent.AttachFile(dispatch_token=dispatch.dispatch_token, file=uploaded)
    assert read(stage.caller, uploaded) == read(link.agent, dispatch.files[0]) == b"private"
    assert read(stage.caller, passed, offset=3) == b"vate"


def test_an_agent_loses_the_files_with_the_attempt_and_the_next_gets_them(stage):
    stage.allow()
    first = stage.attach()
    task = stage.submit(files=[upload(stage.caller, b"in")])
    lost = first.next()
    attachment = {"dispatch_token": lost.dispatch_token, "file": upload(first.agent, b"out")}
    first.agent.AttachFile(**attachment)
    second = stage.attach()
    first.hang_up()
    dispatch = second.next()
    given = (*dispatch.files, *dispatch.attachments)
    assert [read(second.agent, file) for file in given] == [b"in", b"out"]
    with refused("NOT_FOUND"):
        read(first.agent, lost.files[0])
    with refused("STALE_ATTEMPT"):
        first.agent.AttachFile(**attachment)
    second.finish(dispatch, "done")
    assert read(stage.caller, stage.ended(task).files[0]) == b"out"
    with refused("NOT_FOUND"):
        read(second.agent, dispatch.files[0])


def test_a_reference_cannot_claim_another_hash(stage):
    stage.allow()
    stage.attach()
    file = upload(stage.caller, b"one")
    file.sha256 = hashlib.sha256(b"two").hexdigest()
    with refused("INVALID_ARGUMENT", "another size or sha256"):
        stage.submit(files=[file])


@pytest.mark.parametrize(("size", "hashed"), [(3, b"abd"), (2, b"abc"), (4, b"abc")])
def test_an_upload_that_is_not_what_was_announced_is_refused(stage, size, hashed):
    requests = [
        UploadRequest(file={"name": "a", "size": size}),
        UploadRequest(data=b"abc"),
        UploadRequest(sha256=hashlib.sha256(hashed).hexdigest()),
    ]
    stub = FileServiceStub(stage.caller.channel)
    with pytest.raises(grpc.RpcError) as failure:
        list(stub.Upload(iter(requests), metadata=stage.caller.metadata))
    assert failure.value.code() == grpc.StatusCode.DATA_LOSS


def test_an_http_endpoint_is_told_of_its_files(stage):
    stage.allow()
    stage.endpoint(http_endpoint(lambda headers, _: (200, headers["Reach-Files"])))
    task = stage.ended(stage.submit(files=[upload(stage.caller, b"x", "华.txt")]))
    [told] = json.loads(task.output_json)
    assert (told["name"], told["size"], told["task_id"]) == ("华.txt", 1, task.task_id)
