"""A TCP connection between two ranks, on which every byte after the greetings is sealed.

Each side greets with `_PROTOCOL` and a fresh X25519 key. Each direction's AES-GCM key comes from
their exchange, the shared secret and both greetings, and a frame's nonce is its number. So a frame
opens only in its own place, direction and connection.

A frame is `_FRAME` and the sealed bytes. A message is one frame or more, and holds JSON and arrays:
nothing that arrives is unpickled.
"""

import json
import math
import socket
import struct
import threading
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

Message = dict[str, Any]

_PROTOCOL = b"HRRANKS1"
_FRAME = struct.Struct("<I?")  # the length before sealing, and whether the message ends here
_MAX_FRAME = 1 << 20
_KEY_BYTES, _NONCE_BYTES, _TAG_BYTES = 32, 12, 16
_HEADER = struct.Struct("<Q")  # the length of a message's JSON


class Link:
    """Owns the connection. Any failure, a forgery included, is an OSError.

    Any thread may send, and one may receive.
    """

    def __init__(self, connection: socket.socket, secret: bytes, *, calling: bool) -> None:
        """Returns once the other side has shown that it has the secret."""
        self.connection = connection
        self._sending = threading.Lock()
        self._sent, self._received = count(), count()
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._outward, self._inward = self._agree_on_keys(secret, calling)
            # The caller goes first, so a stranger gets nothing to test guesses against.
            if calling:
                self.send({})
            self._read_frame()
            if not calling:
                self.send({})
        except BaseException:
            connection.close()
            raise

    def send(self, message: Message) -> None:
        body = memoryview(_encode(message))
        with self._sending:
            for start in range(0, len(body), _MAX_FRAME):
                part = body[start : start + _MAX_FRAME]
                head = _FRAME.pack(len(part), start + len(part) == len(body))
                nonce = next(self._sent).to_bytes(_NONCE_BYTES)
                self.connection.sendall(head + self._outward.encrypt(nonce, part, head))

    def receive(self) -> Message:
        body, ended = bytearray(), False
        while not ended:
            part, ended = self._read_frame()
            body += part
        return _decode(body)

    def shut_down(self) -> None:
        """Fails the calls in progress and all later ones, on both sides."""
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.connection.close()

    def _agree_on_keys(self, secret: bytes, calling: bool) -> tuple[AESGCM, AESGCM]:
        private = X25519PrivateKey.generate()
        ours = _PROTOCOL + private.public_key().public_bytes_raw()
        self.connection.sendall(ours)
        theirs = self._read(len(ours))
        try:
            shared = private.exchange(
                X25519PublicKey.from_public_bytes(theirs.removeprefix(_PROTOCOL))
            )
        except ValueError:
            raise ConnectionError("it is not a rank of this version") from None
        greetings = ours + theirs if calling else theirs + ours
        keys = HKDF(SHA256(), 2 * _KEY_BYTES, salt=secret, info=greetings).derive(shared)
        callers, answerers = AESGCM(keys[:_KEY_BYTES]), AESGCM(keys[_KEY_BYTES:])
        return (callers, answerers) if calling else (answerers, callers)

    def _read_frame(self) -> tuple[bytes, bool]:
        head = self._read(_FRAME.size)
        length, ended = _FRAME.unpack(head)
        nonce = next(self._received).to_bytes(_NONCE_BYTES)
        if length <= _MAX_FRAME:
            with suppress(InvalidTag):
                return self._inward.decrypt(nonce, self._read(length + _TAG_BYTES), head), ended
        raise ConnectionError("a message was not sealed with this RUNTIME_PIPELINE_KEY")

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            if not (part := self.connection.recv(size)):
                raise ConnectionError("the connection was closed")
            parts.append(part)
            size -= len(part)
        return b"".join(parts)


def _encode(message: Message) -> bytes:
    arrays = {key: value for key, value in message.items() if isinstance(value, np.ndarray)}
    plain = {key: value for key, value in message.items() if key not in arrays}
    shapes = {key: (array.dtype.str, array.shape) for key, array in arrays.items()}
    header = json.dumps([plain, shapes]).encode()
    header += b" " * (-len(header) % 8)  # keeps the arrays aligned
    return b"".join([_HEADER.pack(len(header)), header, *(a.tobytes() for a in arrays.values())])


def _decode(body: bytearray) -> Message:
    start = _HEADER.size + _HEADER.unpack_from(body)[0]
    plain, shapes = json.loads(body[_HEADER.size : start])
    message: Message = plain
    for key, (dtype, shape) in shapes.items():
        message[key] = np.frombuffer(body, dtype, math.prod(shape), start).reshape(shape)
        start += message[key].nbytes
    return message
