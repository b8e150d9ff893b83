"""Keeps every AWS client of the suite, in whichever process, on this machine."""

import os
import socket
from functools import cache

REGION = "eu-west-1"
SECRET = "hush-hush"


def confine_aws_clients(environ=os.environ):
    for name in [name for name in environ if name.startswith("AWS_")]:
        del environ[name]
    exempt = environ.get("no_proxy") or environ.get("NO_PROXY")
    environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{_closed_port().getsockname()[1]}",
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_DEFAULT_REGION=REGION,
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        BOTO_CONFIG=os.devnull,
        no_proxy=",".join(filter(None, [exempt, "127.0.0.1"])),
    )


@cache
def _closed_port():
    """A socket that never listens, so that a client with no endpoint is refused at once."""
    reserved = socket.socket()
    reserved.bind(("127.0.0.1", 0))
    return reserved
