"""Plain HTTP requests to a gateway."""

import http.client
import json
from contextlib import closing
from typing import NamedTuple


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: dict


def send(address, method, path, body=None, token=None, **headers):
    if token:
        headers["Authorization"] = f"Bearer {token}"
    with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request(method, path, json.dumps(body) if type(body) is dict else body, headers)
        response = connection.getresponse()
        return Answer(response.status, response.headers, json.load(response))


def assert_problem(answer, status, reason, cause=""):
    assert answer.headers["Content-Type"] == "application/problem+json"
    assert (answer.status, answer.body["status"], answer.body["reason"]) == (status, status, reason)
    assert cause in answer.body["detail"]
