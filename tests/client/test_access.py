"""URLs, API keys and TLS."""

import asyncio
import socket
import ssl
import subprocess
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

from jackstay import errors
from jackstay.client import AsyncClient, Client
from jackstay.client.access import read_api_key
from jackstay.client.transports import Endpoint
from jackstay.guides import Guide
from tests.tiny_models import make_tiny_llama

OK = Guide.choice(["ok"])


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """One file with a key and a self-signed certificate for 127.0.0.1."""
    path = tmp_path_factory.mktemp("tls") / "proxy.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=proxy"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout - -out -"
    path.write_bytes(subprocess.run(command.split(), check=True, capture_output=True).stdout)
    return path


@pytest.fixture(scope="module")
def guarded(start_server, tmp_path_factory):
    model = tmp_path_factory.mktemp("tiny")
    make_tiny_llama(model)
    with start_server(model, "--backend=cpu", env={"JACKSTAY_API_KEY": "s3cret"}) as server:
        yield server


async def start_tls_proxy(port, certificate, protocol):
    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def relay(front_reader, front_writer):
        back_reader, back_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(front_reader, back_writer), copy(back_reader, front_writer))

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    context.set_alpn_protocols([protocol])
    return await asyncio.start_server(relay, "127.0.0.1", 0, ssl=context)


@pytest.mark.parametrize("door", ["grpc_url", "http_url", "openai_url"])
def test_a_key_and_tls_through_a_proxy(guarded, certificate, door):
    async def visit(inner):
        protocol = "h2" if inner.scheme == "grpc" else "http/1.1"
        proxy = await start_tls_proxy(inner.port, certificate, protocol)
        url = f"{inner.scheme}s://127.0.0.1:{proxy.sockets[0].getsockname()[1]}{inner.path}"

        async def ask(**access):
            async with AsyncClient(url, max_retries=0, **access) as client:
                return await client.generate("Hello", OK)

        assert await ask(api_key="s3cret", ca_file=certificate) == "ok"
        with pytest.raises(errors.AuthenticationError, match="did not accept"):
            await ask(api_key="wrong", ca_file=certificate)
        with pytest.raises(errors.AuthenticationError, match="JACKSTAY_API_KEY"):
            await ask(ca_file=certificate)
        with pytest.raises(errors.SetupError, match="--ca-file"):
            await ask(api_key="s3cret")
        proxy.close()

    asyncio.run(visit(urlsplit(getattr(guarded, door))))


def test_the_key_comes_from_the_environment_or_a_file(openai, monkeypatch, tmp_path):
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbffrom-file\r\n")
    monkeypatch.setenv("JACKSTAY_API_KEY_FILE", str(tmp_path / "key"))
    for api_key in (None, "given", ""):
        with Client(openai.url, api_key=api_key) as client:
            client.generate("Q")
    assert openai.authorizations == ["Bearer from-file", "Bearer given", None]

    monkeypatch.setenv("JACKSTAY_API_KEY", "other")
    with pytest.raises(errors.SetupError, match="not both"):
        read_api_key()


@pytest.mark.parametrize("content", ["", "\n", "top secret", "fine\ntop secret", "tøpsecret"])
def test_a_key_that_cannot_travel_is_refused_unquoted(monkeypatch, tmp_path, content):
    (tmp_path / "key").write_text(content)
    monkeypatch.setenv("JACKSTAY_API_KEY_FILE", str(tmp_path / "key"))
    with pytest.raises(errors.SetupError, match="printable ASCII") as caught:
        read_api_key()
    assert "secret" not in str(caught.value)


def test_loopback_never_goes_through_the_environments_proxy(triton, openai, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        for url in (triton.url, openai.url):
            with Client(url, max_retries=0) as client:
                assert client.generate("yes") == "yes"


@pytest.mark.parametrize("scheme", ["grpc", "http"])
def test_a_server_that_is_not_there(scheme):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with Client(f"{scheme}://127.0.0.1:{closed.getsockname()[1]}", max_retries=0) as client:
            assert not client.is_ready()
            with pytest.raises(errors.UnavailableError, match="is the server running"):
                client.generate("Q")


@pytest.mark.parametrize(
    ("url", "protocol", "address", "is_loopback"),
    [
        (None, "grpc", "localhost:8001", True),
        ("grpcs://example.com", "grpc", "example.com:443", False),
        ("HTTP://[::1]:8000/", "http", "[::1]:8000", True),
        ("https://example.com/triton", "http", "example.com:443", False),
        ("http://example.com/llm/v1/", "openai", "example.com:80", False),
    ],
)
def test_the_url_chooses_the_protocol(url, protocol, address, is_loopback):
    endpoint = Endpoint.resolve(url, "secret", None)
    assert (endpoint.protocol, endpoint.address) == (protocol, address)
    assert endpoint.is_loopback == is_loopback
    assert "secret" not in repr(endpoint)


@pytest.mark.parametrize(
    "url",
    ["localhost:8000", "ftp://h", "http://", "http://h:port", "grpc://h/v1", "http://a:secret@h"],
)
def test_a_malformed_url_is_refused(url):
    with pytest.raises(errors.SetupError, match="URL") as caught:
        Endpoint.resolve(url, None, None)
    assert "secret" not in str(caught.value)
