"""TLS on top of a byte stream, with the encryption kept apart from the waiting.

`trio.SSLStream` can be written only by a task that waits. Here a link encrypts a frame and writes it to the
socket at once, as it does without TLS.
"""

import ssl
from contextlib import suppress

import trio

_RECORD_BYTES = 16 * 1024


class TlsStream(trio.abc.Stream):
    """Its end is the end of `transport`. No closing alert is needed, as frames say how long they are."""

    def __init__(
        self, transport: trio.abc.Stream, context: ssl.SSLContext, *, is_server: bool, host: str | None = None
    ) -> None:
        self.transport = transport
        self._arrived, self._to_send = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.connection = context.wrap_bio(self._arrived, self._to_send, is_server, host)

    async def shake_hands(self) -> None:
        """Raises `trio.BrokenResourceError`, whose cause is the `ssl.SSLError` if there was one."""
        while True:
            try:
                self.connection.do_handshake()
            except ssl.SSLWantReadError:
                await self._send_pending()
            except ssl.SSLError as error:
                with suppress(trio.BrokenResourceError):
                    await self._send_pending()  # An alert, which tells the peer why.
                raise trio.BrokenResourceError from error
            else:
                return await self._send_pending()
            if data := await self.transport.receive_some(_RECORD_BYTES):
                self._arrived.write(data)
            else:
                self._arrived.write_eof()

    def encrypt(self, data: bytes | bytearray | memoryview) -> bytes:
        try:
            self.connection.write(data)
        except ssl.SSLError as error:
            raise trio.BrokenResourceError from error
        return self._to_send.read()

    def decrypt(self, data: bytes | bytearray | memoryview) -> bytes:
        """Return the content of the records that `data` completes, which may be none."""
        self._arrived.write(data)
        records = []
        try:
            while self._arrived.pending:
                if not (record := self.connection.read(_RECORD_BYTES)):
                    raise trio.BrokenResourceError("the peer has ended its TLS session")
                records.append(record)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            raise trio.BrokenResourceError from error
        return b"".join(records)

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self.transport.send_all(self.encrypt(data))

    async def wait_send_all_might_not_block(self) -> None:
        await self.transport.wait_send_all_might_not_block()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        """It returns whole records and keeps nothing back, so it may exceed `max_bytes` by one record."""
        await trio.lowlevel.checkpoint()
        content = self.decrypt(b"")  # Records may have come with the end of the handshake.
        while not content and (data := await self.transport.receive_some(max_bytes)):
            content = self.decrypt(data)
        return content

    async def aclose(self) -> None:
        await self.transport.aclose()

    async def _send_pending(self) -> None:
        if data := self._to_send.read():
            await self.transport.send_all(data)
