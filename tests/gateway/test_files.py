"""Files go up and come down over HTTP."""

import hashlib
import http.client
import random
from contextlib import closing
from urllib.parse import urlencode

import pytest

from tests.gateway.client import assert_problem, send

CONTENT = random.Random(1).randbytes(9 * 2**20 + 5)


def path_of(file):
    query = {field: value for field, value in file.items() if field != "file_id"}
    return f"/v1/files/{file['file_id']}?{urlencode(query)}"


def fetch(mesh, file):
    with closing(http.client.HTTPConnection(mesh["gateway"].address, timeout=60)) as client:
        client.request(
            "GET", path_of(file), headers={"Authorization": f"Bearer {mesh.admin_token}"}
        )
        response = client.getresponse()
        return response.headers, response.read()


@pytest.fixture
def upload(mesh):
    def post(content, name="a.txt", **headers):
        path = f"/v1/files?{urlencode({'name': name})}"
        return send(mesh["gateway"].address, "POST", path, content, mesh.admin_token, **headers)

    return post


@pytest.mark.parametrize("content", [b"", CONTENT], ids=["empty", "several parts"])
def test_a_file_comes_back_as_an_attachment_with_a_safe_name(mesh, upload, content):
    file = upload(content, '../é"; x.html').body
    assert (file["size"], file["sha256"]) == (len(content), hashlib.sha256(content).hexdigest())
    headers, body = fetch(mesh, file)
    assert body == content
    assert headers["Content-Disposition"] == "attachment; filename*=UTF-8''_%C3%A9__%20x.html"
    assert headers["Content-Type"] == "application/octet-stream"
    assert headers["X-Content-Type-Options"] == "nosniff"


def test_bytes_with_another_hash_never_arrive_whole(mesh, upload):
    small, large = (upload(each).body | {"sha256": "0" * 64} for each in (b"x", CONTENT[: 2**21]))
    answer = send(mesh["gateway"].address, "GET", path_of(small), token=mesh.admin_token)
    assert_problem(answer, 422, "FILE_DAMAGED")
    with pytest.raises(http.client.IncompleteRead):
        fetch(mesh, large)


def test_an_upload_is_its_uploaders_alone(mesh, upload, unique):
    token = mesh.token(unique("other"))
    answer = send(mesh["gateway"].address, "GET", path_of(upload(b"x").body), token=token)
    assert_problem(answer, 404, "NOT_FOUND")


def test_a_bad_upload_is_refused_before_its_bytes(upload):
    assert_problem(upload(b"", ""), 400, "INVALID_ARGUMENT", "name")
    assert_problem(upload(None, **{"Content-Length": str(2**40)}), 413, "TOO_LARGE")
    assert_problem(
        upload(None, **{"Transfer-Encoding": "chunked"}), 400, "INVALID_ARGUMENT", "Length"
    )
