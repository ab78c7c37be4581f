"""Finds out how a file that another program saved is encoded."""

import codecs
import re

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_DECLARATION = re.compile(
    rb"""\s*<\?xml[^>]*?encoding\s*=\s*["']([\w.:-]+)|(?:#.*\n)?#.*?coding[:=][ \t]*([\w.-]+)"""
)


def detect_encoding(start: bytes) -> str:
    """The codec for a file that begins with `start`: by its mark, its declaration, or UTF-8.

    Raises `LookupError` if it declares something that is no text encoding.
    """
    for mark, name in _MARKS:
        if start.startswith(mark):
            return name
    # Our formats begin with ASCII, so a zero byte gives UTF-16 away.
    if len(start) >= 2 and (start[0] == 0) != (start[1] == 0):
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    declaration = _DECLARATION.match(start[:1024])
    if declaration is None:
        return "utf-8"
    declared = (declaration[1] or declaration[2]).decode()
    # .NET declares UTF-16 in text that is then saved as UTF-8. Bytes just read as ASCII are not.
    return declared if "<".encode(declared) == b"<" else "utf-8"
