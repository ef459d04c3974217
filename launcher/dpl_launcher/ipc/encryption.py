"""Encrypts and authenticates a stream of bytes, with ChaCha20-Poly1305 from `cryptography`.

The stream is cut into records: a length, then the ciphertext. Each direction has a key of its own,
and a record's number is its nonce, so a record that is changed, dropped or replayed does not open.
"""

import struct

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

NONCE_BYTES = 12
_RECORD_BYTES = 1 << 15  # with the tag, its length fits the header
_HEADER = struct.Struct("!H")


def decrypt(key: bytes, nonce: bytes, data: bytes) -> bytes:
    """Raises PermissionError unless the data was encrypted with that key and nonce."""
    try:
        return ChaCha20Poly1305(key).decrypt(nonce, data, None)
    except InvalidTag:
        raise PermissionError("the data was not encrypted with this key") from None


def encrypt(key: bytes, nonce: bytes, data: bytes) -> bytes:
    return ChaCha20Poly1305(key).encrypt(nonce, data, None)


class Encryption:
    """One end of a connection. Its keys must serve no other connection."""

    def __init__(self, sending_key: bytes, receiving_key: bytes) -> None:
        self._sending_key, self._receiving_key = sending_key, receiving_key
        self._sent = self._received = 0
        self._unread = bytearray()

    def encrypt(self, data: bytes) -> bytes:
        records: list[bytes] = []
        for start in range(0, len(data), _RECORD_BYTES):
            nonce, self._sent = self._sent.to_bytes(NONCE_BYTES), self._sent + 1
            record = encrypt(self._sending_key, nonce, data[start : start + _RECORD_BYTES])
            records += _HEADER.pack(len(record)), record
        return b"".join(records)

    def decrypt(self, chunk: bytes) -> bytes:
        """Returns the plain text of the records that the chunk completes."""
        self._unread += chunk
        plain = []
        while len(self._unread) >= _HEADER.size:
            end = _HEADER.size + _HEADER.unpack_from(self._unread)[0]
            if len(self._unread) < end:
                break
            nonce, self._received = self._received.to_bytes(NONCE_BYTES), self._received + 1
            plain.append(
                decrypt(self._receiving_key, nonce, bytes(self._unread[_HEADER.size : end]))
            )
            del self._unread[:end]
        return b"".join(plain)
