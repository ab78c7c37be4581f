"""The files that people write for Onceproof are UTF-8, with any line ending."""

import re

_FIX = (
    "Save the file as UTF-8: choose that in your editor, or in PowerShell write it with "
    "Set-Content -Encoding utf8."
)
# How .xlsx, .ods and .docx files begin, and the older .xls and .doc.
_DOCUMENTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class NotText(Exception):
    """The message gives the cause and the fix, and follows the file's name."""


def text_of(content: bytes) -> str:
    if content.startswith(_DOCUMENTS):
        raise NotText(
            "it is a workbook, a document or an archive, not text. "
            'Save it as plain text in UTF-8: for a spreadsheet, choose "CSV UTF-8".'
        )
    # UTF-16 without a byte order mark would pass for UTF-8.
    if b"\0" in content:
        raise NotText(f"it holds NUL bytes, so it is UTF-16 or is not text. {_FIX}")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise NotText(f"line {line} is not UTF-8, but perhaps cp1252 (ANSI). {_FIX}") from None
    return re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff").rstrip("\x1a"))
