"""A program that copies pipes to its own output, without secrets. Each argument is `from:to`.

It runs without site-packages, to start quickly.
"""

import importlib
import os
import selectors
import sys
from contextlib import suppress
from pathlib import Path

_BLOCK = 64 * 1024
_BYTE_FOR_BYTE = "latin-1"  # whatever the encoding, and wherever a read cuts it


def main(routes: list[str]) -> None:
    sys.path.append(str(Path(__file__).parents[2]))
    redaction = importlib.import_module("base.redaction")
    with selectors.DefaultSelector() as selector:
        for route in routes:
            source, target = map(int, route.split(":"))
            stream = redaction.RedactingStream(redaction.Redactor())
            selector.register(source, selectors.EVENT_READ, (target, stream))
        while selector.get_map():
            for key, _ in selector.select():
                target, stream = key.data
                if block := os.read(key.fd, _BLOCK):
                    _write(target, stream.feed(block.decode(_BYTE_FOR_BYTE)))
                else:
                    _write(target, stream.close())
                    selector.unregister(key.fd)


def _write(target: int, text: str) -> None:
    rest = text.encode(_BYTE_FOR_BYTE)
    with suppress(OSError):  # to stop reading would break the step that writes
        while rest:
            rest = rest[os.write(target, rest) :]


if __name__ == "__main__":
    main(sys.argv[1:])
