"""HTTP itself: TLS, proxies, cookies, and the ways in which a body may be framed or cut off."""

import datetime
import ipaddress
import select
import socket
import ssl
import struct
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from qtool.storage.opening import locate, open_data_file
from tests.support.helpers import needs_posix, refused, run, write_safetensors
from tests.support.web_server import Handler, Server

CONTENT = np.random.default_rng(0).bytes(300_000)


@pytest.fixture(autouse=True)
def fresh_session(isolated):
    """Cookies and trusted certificates would otherwise outlast a test."""
    from qtool.storage.remote import client, connections

    for cached in (client._session, connections._trusted_certificates):
        cached.cache_clear()
    yield
    client._session.cache_clear()


@pytest.fixture(autouse=True)
def files(served):
    (served / "x.raw").write_bytes(CONTENT)
    write_safetensors(served / "m.safetensors", {"w": np.ones(2)})


def read(url):
    return open_data_file(locate(url)).read(0, 10**9)


@pytest.fixture
def certificate(tmp_path):
    """A file with a key, and a certificate for 127.0.0.1 that is signed by it."""
    x509 = pytest.importorskip("cryptography.x509")
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives import serialization as pem
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    signed = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    secret = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    (path := tmp_path / "both.pem").write_bytes(secret + signed.public_bytes(pem.Encoding.PEM))
    return path


@pytest.fixture
def secure(served, certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    server = Server(served)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.url = server.url.replace("http:", "https:")
    with server:
        yield server


def test_a_certificate_must_be_trusted(secure):
    assert "certificate is not trusted" in refused("inspect", f"{secure.url}/m.safetensors")
    assert not secure.requests


def test_a_certificate_must_be_for_the_host(secure, certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert read(f"{secure.url}/x.raw") == CONTENT
    other_name = secure.url.replace("127.0.0.1", "localhost")
    assert "certificate is not trusted" in refused("inspect", f"{other_name}/m.safetensors")


def tunnel(handler):
    handler.server.requests.append((handler.path, dict(handler.headers)))
    handler.close_connection = True
    with socket.create_connection(("127.0.0.1", int(handler.path.rpartition(":")[2]))) as far:
        handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        other = {far: handler.connection, handler.connection: far}
        while ready := select.select(list(other), [], [], 5)[0]:
            if not (data := ready[0].recv(1 << 16)):
                return
            other[ready[0]].sendall(data)


def test_https_goes_through_a_proxy_which_alone_sees_its_password(
    secure, server, certificate, monkeypatch
):
    monkeypatch.setattr(Handler, "do_CONNECT", tunnel, raising=False)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setenv("https_proxy", server.url.replace("://", "://me:p%77@"))
    assert read(f"{secure.url}/x.raw") == CONTENT
    target, headers = server.requests[0]
    assert secure.url.endswith(target) and headers["Proxy-Authorization"] == "Basic bWU6cHc="
    assert not any("Proxy-Authorization" in headers for _, headers in secure.requests)
    assert {headers["Host"] for _, headers in secure.requests} == {target}


@pytest.mark.parametrize("proxy", ["socks5://me:SECRET@127.0.0.1:9", "http://me:SECRET@[oops"])
def test_a_proxy_that_cannot_be_used_is_named_as_the_cause(server, monkeypatch, proxy):
    monkeypatch.setenv("http_proxy", proxy)
    message = refused("inspect", f"{server.url}/m.safetensors")
    assert "http_proxy" in message and "SECRET" not in message and not server.requests


def test_a_signed_query_is_sent_as_it_was_written(server):
    query = "sig=a%2fb%3D&range=[1]&name=*~+"
    assert read(f"{server.url}/x.raw?{query}") == CONTENT
    assert {path for path, _ in server.requests} == {f"/x.raw?{query}"}
    assert {headers["Host"] for _, headers in server.requests} == {server.url.split("/")[2]}


def test_a_redirect_may_set_a_cookie_and_name_a_file_in_utf_8(server, served):
    (served / "é.raw").write_bytes(CONTENT)
    location = "/é.raw".encode().decode("latin-1")

    def log_in(handler):
        if handler.name == "start.raw":
            return handler.answer(302, Location=location, Set_Cookie="seen=1; Path=/")
        return handler.headers["Cookie"] != "seen=1" and handler.answer(403)

    server.intercept = log_in
    assert read(f"{server.url}/start.raw") == CONTENT


def start_range(handler, *headers):
    """Send the headers of a range, and return the bytes that are due."""
    start, stop = handler.span[0], min(handler.span[1], len(CONTENT))
    lines = "HTTP/1.1 206 OK", f"Content-Range: bytes {start}-{stop - 1}/{len(CONTENT)}", *headers
    handler.wfile.write("\r\n".join([*lines, "", ""]).encode())
    return CONTENT[start:stop]


def in_chunks(handler):
    data = start_range(handler, "Transfer-Encoding: chunked")
    for at in range(0, len(data), 7000):
        handler.wfile.write(b"%x\r\n%s\r\n" % (len(data[at : at + 7000]), data[at : at + 7000]))
    return handler.wfile.write(b"0\r\n\r\n")


def until_closed(handler):
    handler.wfile.write(start_range(handler, "Connection: close"))
    return handler.hang_up()


@pytest.mark.parametrize("framing", [in_chunks, until_closed])
def test_a_body_needs_no_length(server, framing):
    server.intercept = framing
    assert read(f"{server.url}/x.raw") == CONTENT


def test_a_reset_loses_no_more_than_a_step(server, monkeypatch):
    needs_posix("the layout of SO_LINGER")
    monkeypatch.setattr("qtool.storage.remote.client._STEP_BYTES", 10_000)

    def reset_midway(handler):
        data = start_range(handler, f"Content-Length: {handler.span[1] - handler.span[0]}")
        handler.wfile.write(data[:95_000])
        if len(data) > 95_000:
            time.sleep(0.2)  # or the reset may overtake the data
            at_once = struct.pack("ii", 1, 0)
            handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)
            handler.close_connection = True
            handler.rfile.close()
            handler.connection.close()
        return True

    server.intercept = reset_midway
    assert read(f"{server.url}/x.raw") == CONTENT


def test_connections_are_used_again(server):
    ports = set()
    server.intercept = lambda handler: ports.add(handler.client_address[1])
    for _ in range(3):
        assert read(f"{server.url}/x.raw") == CONTENT
        refused("inspect", f"{server.url}/absent.gguf")
    assert len(ports) < len(server.requests) / 3


def test_what_lies_beside_a_file_is_asked_for_all_at_once(server):
    together = threading.Barrier(5, timeout=10)  # the config, the folder's page and three indexes
    server.intercept = lambda handler: handler.name != "m.safetensors" and together.wait() < 0
    run("inspect", f"{server.url}/m.safetensors")
    assert not together.broken and len(server.requests) <= 7


def test_a_silent_server_does_not_hold_up_a_programs_exit(server, monkeypatch):
    asked, over = threading.Event(), threading.Event()
    server.intercept = lambda h: h.name != "m.safetensors" and (asked.set() or over.wait())
    monkeypatch.setenv("QTOOL_TIMEOUT", "1000")
    program = (
        "import sys; from qtool.storage.opening import locate;"
        f"locate('{server.url}/m.safetensors').stat(); sys.stdin.read()"
    )
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert asked.wait(60)
            assert process.communicate(timeout=60)[1] == b"" and process.returncode == 0
        finally:
            over.set()
