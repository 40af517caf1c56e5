"""TLS from certificate files.

The dialling end checks the listener's certificate against the CA. It checks host names only if asked, because
addresses are often bare IPs that were unknown when the certificate was made. Another holder of a certificate
from the same CA still cannot pose as the listener: the token's proofs cover the certificate that was shown.
"""

import contextlib
import hashlib
import logging
import os
import ssl
from urllib.parse import urlsplit

import trio

from actors._base.errors import Unauthorized
from actors._base.quick_dataclass import dataclass
from actors._transport.tls_stream import TlsStream

logger = logging.getLogger("actors")

_NAME_MISMATCHES = (62, 64)
"""OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and X509_V_ERR_IP_ADDRESS_MISMATCH."""


class TlsError(ValueError):
    """The files cannot be used. The message is one line."""


@dataclass(frozen=True)
class _Loaded:
    server: ssl.SSLContext
    client: ssl.SSLContext
    fingerprint: bytes
    key_and_chain: tuple[bytes, bytes]


class Tls:
    """A process's certificate, and the CA that it trusts. Files that change are read again.

    Without `cert` and `key`, it generates a certificate, whose fingerprint becomes part of its address.
    """

    def __init__(
        self, ca: str, cert: str | None = None, key: str | None = None, check_names: bool = False
    ) -> None:
        if (cert is None) != (key is None):
            raise TlsError("a TLS certificate and its key go together; give both or neither")
        self._ca = ca
        self._check_names = check_names
        self._pair = (cert, key) if cert is not None and key is not None else None
        self._made_up = None if self._pair else _make_up_certificate()
        self._stamps = self._stamp_files()
        self._loaded = self._load()

    def __reduce__(self) -> tuple[object, ...]:
        return Tls, (self._ca, *(self._pair or (None, None)), self._check_names)

    def secure_url(self, url: str) -> str:
        """Turn the plain `url` of our own listener into its address under TLS.

        Raises Unauthorized if peers that check names would refuse our certificate at that address.
        """
        url = url.replace("ws://", "wss://", 1)
        if self._pair and self._check_names:
            host = urlsplit(url).hostname
            try:
                _try_handshake(self._loaded.client, self._loaded.server, host)
            except ssl.SSLError:
                raise Unauthorized(
                    f"names are checked, and the TLS certificate {self._pair[0]} does not name {host}; "
                    "add that to its subjectAltName, or listen at a name that it has"
                ) from None
        return url if self._pair else f"{url}/{self._loaded.fingerprint.hex()}"

    def server_context(self) -> ssl.SSLContext:
        """A context for an HTTPS server, which shows the latest certificate to each new connection."""

        def use_latest(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
            connection.context = self._latest().server

        context = _new_server_context()
        context.sni_callback = use_latest
        return context

    def key_and_chain(self) -> tuple[bytes, bytes]:
        """The latest key and certificate chain as PEM, for a server that does not take an `SSLContext`."""
        return self._latest().key_and_chain

    async def accept(self, stream: trio.abc.Stream) -> tuple[trio.abc.Stream, bytes]:
        """Return the encrypted stream and our certificate's fingerprint. Raises ConnectionError."""
        loaded = self._latest()
        secured = TlsStream(stream, loaded.server, is_server=True)
        try:
            await secured.shake_hands()
        except trio.BrokenResourceError as error:
            raise ConnectionError(f"its TLS handshake failed ({error.__cause__})") from None
        return secured, loaded.fingerprint

    async def dial(self, stream: trio.abc.Stream, url: str) -> tuple[trio.abc.Stream, bytes]:
        """Return the encrypted stream and the peer's fingerprint. Raises Unauthorized or ConnectionError."""
        pinned = urlsplit(url).path.strip("/")
        context = _new_client_context(ssl.CERT_NONE) if pinned else self._latest().client
        host = urlsplit(url).hostname if context.check_hostname else None
        secured = TlsStream(stream, context, is_server=False, host=host)
        try:
            await secured.shake_hands()
        except trio.BrokenResourceError as error:
            if isinstance(cause := error.__cause__, ssl.SSLCertVerificationError):
                is_name = cause.verify_code in _NAME_MISMATCHES
                problem = "is for another host" if is_name else f"does not pass the CA in {self._ca}"
                raise Unauthorized(f"the certificate of {url} {problem}: {cause.verify_message}") from None
            raise ConnectionError("it did not answer in TLS; was it started with a certificate?") from None
        fingerprint = _fingerprint(secured.connection.getpeercert(binary_form=True))
        if pinned and pinned != fingerprint.hex():
            raise Unauthorized(f"{url} shows another certificate than the one in its address")
        return secured, fingerprint

    def _latest(self) -> _Loaded:
        if (stamps := self._stamp_files()) != self._stamps:
            self._stamps = stamps
            try:
                self._loaded = self._load()
            except TlsError as error:
                # This happens when a certificate has been replaced and its key has not been yet.
                logger.warning("keeping the TLS files as they were last read: %s", error)
        return self._loaded

    def _stamp_files(self) -> list[tuple[int, int, int]]:
        stamps = []
        for path in (self._ca, *(self._pair or ())):
            with contextlib.suppress(OSError, ValueError):
                status = os.stat(path)
                stamps.append((status.st_ino, status.st_ctime_ns, status.st_size))
        return stamps

    def _load(self) -> _Loaded:
        client = _new_client_context(ssl.CERT_REQUIRED)
        _trust(client, self._ca, "CA")
        if self._pair is None:
            assert self._made_up is not None
            server, fingerprint = self._made_up
            client.check_hostname = self._check_names
            return _Loaded(server, client, fingerprint, (b"", b""))
        cert, key = self._pair
        chain = _trust(_new_client_context(ssl.CERT_NONE), cert, "certificate")
        key_and_chain = _read(key, "key"), chain
        server = _load_pair(cert, key)
        try:
            fingerprint = _try_handshake(client, server)
        except ssl.SSLError as error:
            reason = getattr(error, "verify_message", None) or _in_words(error)
            raise TlsError(
                f"the TLS certificate {cert} does not pass the CA in {self._ca}: {reason}"
            ) from None
        client.check_hostname = self._check_names
        return _Loaded(server, client, fingerprint, key_and_chain)


def check_scheme(url: str, tls: Tls | None) -> None:
    """Refuse a `url` whose scheme disagrees with this process. An address never turns TLS on or off."""
    if tls is None and url.startswith("wss://"):
        raise Unauthorized(f"{url} uses TLS, and this process has no CA file to check it with")
    if tls is not None and url.startswith("ws://"):
        raise Unauthorized(f"{url} is plain text, and this process uses TLS; write wss:// if it does too")


def _new_server_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    return context


def _new_client_context(verify_mode: ssl.VerifyMode) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = verify_mode
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # The cluster's CA need not be a root.
    return context


def _read(path: str, what: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(4 * 1024**2)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise TlsError(f"cannot read the TLS {what} file {path}: {reason}") from None


def _trust(context: ssl.SSLContext, path: str, what: str) -> bytes:
    """Add the certificates in a file to those that `context` trusts, and return the file's content."""
    content = _read(path, what)
    try:
        context.load_verify_locations(cadata=content.decode("ascii", errors="ignore"))
    except (ssl.SSLError, ValueError):
        raise TlsError(f"the TLS {what} file {path} holds no certificate in PEM form") from None
    return content


def _load_pair(cert: str, key: str) -> ssl.SSLContext:
    def refuse_to_ask() -> str:
        raise TlsError(f"the TLS key {key} needs a passphrase; remove that with `openssl pkey`")

    context = _new_server_context()
    try:
        context.load_cert_chain(cert, key, refuse_to_ask)
    except OSError as error:
        reason = getattr(error, "reason", None)
        if reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise TlsError(f"the TLS key {key} is not the key of the certificate {cert}") from None
        if reason in (None, "PEM_LIB"):
            raise TlsError(f"the TLS key file {key} holds no private key in PEM form") from None
        raise TlsError(f"the TLS certificate {cert} cannot be used: {_in_words(error)}") from None
    return context


def _in_words(error: OSError) -> str:
    return str(getattr(error, "reason", None) or error).lower().replace("_", " ")


def _try_handshake(client: ssl.SSLContext, server: ssl.SSLContext, host: str | None = None) -> bytes:
    """Do a handshake in memory, to find bad files before a peer does. Returns the server's fingerprint."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    dialler = client.wrap_bio(down, up, server_hostname=host)
    listener = server.wrap_bio(up, down, server_side=True)
    for end in (dialler, listener) * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return _fingerprint(dialler.getpeercert(binary_form=True))


def _fingerprint(certificate: bytes | None) -> bytes:
    assert certificate is not None, "TLS 1.3 has no anonymous servers"
    return hashlib.sha256(certificate).digest()


def _make_up_certificate() -> tuple[ssl.SSLContext, bytes]:
    # Imported here because only a client with no certificate needs them.
    import datetime
    import tempfile

    from cryptography import x509
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.hashes import SHA256

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=client")
    # It is known by its fingerprint, so nobody looks at its dates.
    now = datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now, now)
    certificate = builder.sign(key, SHA256())
    # The ssl module loads keys only from files, so the key is locked with a passphrase that is not kept.
    passphrase = os.urandom(32).hex().encode()
    pem, locked = serialization.Encoding.PEM, serialization.BestAvailableEncryption(passphrase)
    context = _new_server_context()
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(certificate.public_bytes(pem))
        file.write(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, locked))
        context.load_cert_chain(file.name, password=passphrase)
    return context, certificate.fingerprint(SHA256())
