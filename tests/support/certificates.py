"""Certificates for TLS on loopback, and a client that uses them."""

import http.client
import json
import socket
import ssl
from contextlib import closing

from reach_cli.local.authority import Authority


def variables(tls):
    files = {"CA": tls.ca_file, "CERT": tls.cert_file, "KEY": tls.key_file}
    return {f"REACH_{name}_FILE": str(path or "") for name, path in files.items()}


def for_loopback(folder, name):
    """A certificate for 127.0.0.1 from a CA of its own."""
    return Authority(folder, name).issue(name, ["127.0.0.1"])


def client_context(tls):
    context = ssl.create_default_context(cafile=tls.ca_file)
    if tls.cert_file:
        context.load_cert_chain(tls.cert_file, tls.key_file)
    return context


def ask(port, context, path, token="", name="127.0.0.1", post=None):
    """The status and text of a request on loopback, where the certificate must hold `name`."""
    headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
    headers["Content-Type"] = "application/json"
    with closing(http.client.HTTPConnection(name)) as connection:
        plain = socket.create_connection(("127.0.0.1", port), timeout=60)
        connection.sock = context.wrap_socket(plain, server_hostname=name)
        connection.request("POST" if post else "GET", path, post and json.dumps(post), headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
