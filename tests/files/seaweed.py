"""A real S3 server."""

import http.client
import json
import os
from contextlib import closing
from pathlib import Path

from reach_cli.local.ports import free_block
from tools.daemons import Daemon, ask_http
from tools.programs import find

KEYS = {"accessKey": "test", "secretKey": "test-secret"}


class Seaweed(Daemon):
    """SeaweedFS with one bucket. It listens on loopback alone and reports to nobody."""

    location = "s3://bucket/prefix"

    def __init__(self, directory):
        first = free_block(8)
        self._ports = range(first, first + 8)
        self._filer, self._s3 = f"127.0.0.1:{first + 4}", f"127.0.0.1:{first + 6}"
        identity = {"name": "test", "credentials": [KEYS], "actions": ["Admin", "Read", "Write"]}
        (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = [find("weed"), "server", f"-dir={directory}", "-s3", "-s3.config=s3.json"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
        command += ["-master.telemetry=false", "-master.telemetry.url=", "-master.peers=none"]
        command += ["-master.volumeSizeLimitMB=4096", "-volume.max=16", "-volume.minFreeSpace=0"]
        for port, part in zip(self._ports[::2], ("master", "volume", "filer", "s3"), strict=True):
            command += [f"-{part}.port={port}", f"-{part}.port.grpc={port + 1}"]
        environment = {"PATH": os.environ["PATH"], "HOME": str(directory)}
        # In its first 15 s it makes only one volume, and by default a bucket waits for seven.
        environment["WEED_MASTER_VOLUME_GROWTH_COPY_1"] = "1"
        super().__init__(command, directory / "log", cwd=directory, env=environment)

    @property
    def client_env(self):
        """With fixed keys a client asks no metadata service; if it did, it would ask this one."""
        return {
            "AWS_ENDPOINT_URL": f"http://{self._s3}",
            "AWS_METADATA_ENDPOINT": f"http://{self._s3}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": KEYS["accessKey"],
            "AWS_SECRET_ACCESS_KEY": KEYS["secretKey"],
        }

    def wait_ready(self):
        self.wait_until(lambda: ask_http(self._s3, "/status") is not None)
        with closing(http.client.HTTPConnection(self._filer, timeout=60)) as filer:
            filer.request("POST", "/buckets/bucket/")  # A folder there is a bucket.
            assert filer.getresponse().status == 201

    def stop(self):
        super().stop()
        for port in self._ports:  # It has no option for where some of its sockets go.
            for socket in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                socket.unlink(missing_ok=True)
