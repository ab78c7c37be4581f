"""A serialised value, as it is kept in a text column."""

import base64
from typing import NamedTuple

_BINARY = ";base64"


class Payload(NamedTuple):
    content_type: str
    text: str

    @classmethod
    def of(cls, content_type: str, data: str | bytes) -> "Payload":
        if isinstance(data, bytes):
            return cls(content_type + _BINARY, base64.b64encode(data).decode())
        if "\0" in data or not data.isascii():  # fits any server encoding, as JSON always does
            return cls.of(content_type, data.encode(errors="surrogatepass"))
        return cls(content_type, data)

    @property
    def size(self) -> int:
        """In bytes, as serialised."""
        return len(self.text) * 3 // 4 if self.content_type.endswith(_BINARY) else len(self.text)

    def unpack(self) -> tuple[str | bytes, str, str]:
        """The data, its content type and its encoding, as Kombu takes them."""
        if self.content_type.endswith(_BINARY):
            return base64.b64decode(self.text), self.content_type.removesuffix(_BINARY), "binary"
        return self.text, self.content_type, "utf-8"
