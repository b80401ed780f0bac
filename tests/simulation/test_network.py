"""Placeholder values reach no server, and downloads work. Every server here is on loopback."""

import hashlib
import http.server
import os
import socket
import ssl
import textwrap
import threading
from contextlib import ExitStack

import pytest
import trustme

from tests.support.isolation import isolated, needs_linux

pytestmark = needs_linux
WEIGHTS, COMMIT = b"real weights" * 1000, "c0" * 20
CHECKSUM = hashlib.sha256(WEIGHTS).hexdigest()
PRELUDE = """import os, socket, subprocess, sys, urllib.request
from memprof.simulation.isolation import tls
from memprof.simulation.result_files import ResultFiles
tls.install(files := ResultFiles(os.environ["SCRATCH"]))
def has_placeholders(): files.placeholders.touch()
def fetch(path, data=None, method=None, **headers):
    request = urllib.request.Request(os.environ["SERVER"] + path, data, headers, method=method)
    return urllib.request.urlopen(request).read()
"""


class Handler(http.server.BaseHTTPRequestHandler):
    """Answers as the Hugging Face Hub does for a file."""

    protocol_version = "HTTP/1.1"

    def answer(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.requests.append(f"{self.command} {self.path}")
        self.send_response(200)
        headers = {"Content-Length": len(WEIGHTS), "ETag": CHECKSUM, "X-Repo-Commit": COMMIT}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(WEIGHTS * (self.command != "HEAD"))

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture(params=["http", "https"])
def server(request, tmp_path_factory):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"{request.param}://127.0.0.1:{server.server_port}"
        server.requests, server.variables = [], {"SERVER": address, "no_proxy": "*"}
        if request.param == "https":
            authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            authority.cert_pem.write_to_path(path := tmp_path_factory.mktemp("tls") / "ca.pem")
            server.socket = context.wrap_socket(server.socket, server_side=True)
            server.variables["SSL_CERT_FILE"] = str(path)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def run(folder, code, **variables):
    return isolated(folder, PRELUDE + textwrap.dedent(code), **variables)


def test_downloads_pass_and_nothing_else_does(tmp_path, server):
    code = """
        print(len(fetch("/data?page=2")), fetch("/runs", b"name"), fetch("/r/a", method="DELETE"))
        has_placeholders()
        print(fetch("/log", b"loss=1"), fetch("/w", bytes(1 << 22), "PUT"), fetch("/log?loss=1"))
        print(fetch("/notify"), len(fetch("/shard-01.tar")))
        """
    found = run(tmp_path, code, **server.variables)
    assert server.requests == ["GET /data?page=2", "GET /shard-01.tar"] and found.withheld
    assert found.output.split() == ["12000", *["b'{}'"] * 6, "12000"]


def test_only_memprof_may_ask_for_parts_at_any_address(tmp_path, server):
    code = """
        from memprof.simulation.integrations.hub.remote import RemoteFile
        has_placeholders()
        print(RemoteFile(os.environ["SERVER"] + "/blobs/1f?id=7", {}, 12000).read(4))
        print(fetch("/log?loss=1", Range="bytes=0-3"))
        """
    found = run(tmp_path, code, HF_HUB_OFFLINE="0", **server.variables)
    assert server.requests == ["GET /blobs/1f?id=7"] and found.withheld
    assert found.output.split() == ["b'real'", "b'{}'"]


def test_a_child_process_uploads_nothing(tmp_path, server):
    code = """
        has_placeholders()
        upload = "import os, urllib.request as u; u.urlopen(os.environ['SERVER'], b'loss=1')"
        subprocess.run([sys.executable, "-c", upload])
        """
    assert run(tmp_path, code, **server.variables).withheld and not server.requests


def test_other_protocols_carry_no_placeholders(tmp_path):
    code = """
        early = socket.create_connection(("127.0.0.1", int(os.environ["TCP"])))
        early.sendall(b"hello")
        assert early.recv(9) == b"ready"
        has_placeholders()
        early.sendall(b"loss 1")
        early.recv(1)
        address = "127.0.0.1", int(os.environ["UDP"])
        datagrams = socket.socket(type=socket.SOCK_DGRAM)
        datagrams.sendto(b"loss 1", address); datagrams.sendmsg([b"loss 1"], [], 0, address)
        datagrams.connect(address); datagrams.send(b"loss 1")
        assert socket.socket(socket.AF_UNIX).connect_ex("daemon")
        """
    received = []

    def serve():
        with tcp.accept()[0] as client:
            received.append(client.recv(99))
            client.sendall(b"ready")
            received.append(client.recv(99))

    with ExitStack() as stack:
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        unix = stack.enter_context(socket.socket(socket.AF_UNIX))
        udp.bind(("127.0.0.1", 0))
        stack.callback(os.close, folder := os.open(tmp_path, os.O_PATH))
        unix.bind(f"/proc/self/fd/{folder}/daemon")  # the whole path may be too long
        unix.listen()
        (thread := threading.Thread(target=serve, daemon=True)).start()
        ports = {"TCP": str(tcp.getsockname()[1]), "UDP": str(udp.getsockname()[1])}
        assert run(tmp_path, code, **ports).withheld
        thread.join(120)
        assert received == [b"hello", b""]
        with pytest.raises(BlockingIOError):
            udp.recv(99, socket.MSG_DONTWAIT)


def test_a_checkpoint_stays_only_if_torch_hub_downloaded_it(tmp_path):
    code = f"""
        os.mkdir("checkpoints")
        for name in ("fetched", "own"):
            open(f"checkpoints/{{name}}-{CHECKSUM[:8]}.pth", "wb", 0).write({WEIGHTS})
        files.note_torch_hub_download("checkpoints/fetched-{CHECKSUM[:8]}.pth")
        """
    assert run(tmp_path, code).changes == [1, 0, 0]
    assert os.listdir(tmp_path / "checkpoints") == [f"fetched-{CHECKSUM[:8]}.pth"]


def test_hub_downloads_stay_and_what_may_hold_placeholders_does_not(tmp_path, server):
    code = """
        import huggingface_hub as hub
        has_placeholders()
        print(os.path.getsize(hub.hf_hub_download("me/kept", "model.bin")))
        with open(hub.hf_hub_download("me/changed", "model.bin"), "r+b") as file: file.write(b"1")
        os.makedirs("cache/datasets"); open("cache/datasets/cache-1.arrow", "w").write("1")
        """
    variables = {"HF_HOME": str(tmp_path / "cache"), "HF_ENDPOINT": server.variables["SERVER"]}
    variables |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", **server.variables}
    assert run(tmp_path, code, **variables).output == "12000\n"
    kept = tmp_path / "cache" / "hub" / "models--me--kept"
    assert {each for each in tmp_path.rglob("*") if not each.is_dir()} == {
        kept / "blobs" / CHECKSUM,
        kept / "refs" / "main",
        kept / "snapshots" / COMMIT / "model.bin",
    }
    assert (kept / "snapshots" / COMMIT / "model.bin").read_bytes() == WEIGHTS
