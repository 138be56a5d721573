"""Uploads through the generated stubs."""

import hashlib

from agentreach.v1.files_pb2 import UploadRequest
from agentreach.v1.files_pb2_grpc import FileServiceStub


def upload(client, content, name="file"):
    requests = [
        UploadRequest(file={"name": name, "size": len(content)}),
        UploadRequest(data=content),
        UploadRequest(sha256=hashlib.sha256(content).hexdigest()),
    ]
    call = FileServiceStub(client.channel).Upload(iter(requests), metadata=client.metadata)
    return list(call)[-1].file
