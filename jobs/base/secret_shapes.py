"""Finds secrets in text: by their own shape, or by the name that stands before them.

Every pattern is anchored on a literal and bounded, so hostile text is handled in linear time.
Only a private key spans lines.
"""

import re
from collections.abc import Iterator

Span = tuple[int, int]

# No secret is followed further than this, which bounds what a stream holds back.
LONGEST_SECRET = 16_384

_TOKENS = (
    r"gh[pousr]_[A-Za-z0-9]{20,}",
    r"github_pat_\w{20,}",
    r"glpat-[\w-]{20,}",
    r"sk-[\w-]{20,}",
    r"[sr]k_(?:live|test)_[A-Za-z0-9]{10,}",
    r"whsec_[A-Za-z0-9]{20,}",
    r"xox[abeprs]-[\w-]{10,}",
    r"xapp-[\w-]{20,}",
    r"A[KS]IA[A-Z0-9]{16}",
    r"AIza[\w-]{35}",
    r"ya29\.[\w-]{20,}",
    r"npm_[A-Za-z0-9]{30,}",
    r"pypi-[\w-]{40,}",
    r"hf_[A-Za-z0-9]{30,}",
    r"eyJ[\w-]{8,512}+\.eyJ[\w-]{8,8192}+\.[\w-]*",
)
# In a repr, a token may follow the letter of an escaped line end.
_TOKEN = re.compile(rf"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))(?:{'|'.join(_TOKENS)})", re.ASCII)
# A password may hold an unescaped slash, but "host:8080/path@2" holds no password.
_IN_URL = re.compile(r"://[^\s:/]{0,128}+:([^\s/]{1,1024}(?=@)|(?!\d+/)[^\s\"'@]{1,256}+(?=@))")
_BEARER = re.compile(r"\bBearer ([\w.~+/=-]{8,})", re.ASCII)

_KEY_START = r"-----BEGIN [A-Z ]{0,24}PRIVATE KEY(?: BLOCK)?-----"
_AFTER_KEY_START = rf"(?>(?:[^-]|-(?!----)){{0,{LONGEST_SECRET}}})"
OPEN_KEY = re.compile(rf"{_KEY_START}{_AFTER_KEY_START}\Z")
_KEY = re.compile(rf"{_KEY_START}({_AFTER_KEY_START})")
_BASE64 = "[A-Za-z0-9+/]"
_LINE_END = r"(?:\r?\n|(?:\\{1,4}r)?\\{1,4}n)"
# Quotes, a diff's marks and indents may stand between the lines of a key.
_BREAK = rf"(?>(?:[\"',]{{0,3}}{_LINE_END}){{1,3}})[ \t\"'#>+-]{{0,40}}+"
_KEY_LINE = rf"{_BASE64}++=*+(?=[\"',]{{0,3}}(?:{_LINE_END}|\Z))"
_FIRST_LINES = re.compile(rf"{_BREAK}({_KEY_LINE}(?>(?:{_BREAK}{_KEY_LINE})*))")
_LONG_LINES = re.compile(
    rf"(?:MII{_BASE64}{{3,}}+|{_BASE64}{{40,}}+)=*+"
    rf"(?>(?:{_BREAK}{_KEY_LINE})*)(?: {_BASE64}++=*+(?= ?\Z))?"
)

# How the name of a secret ends.
SECRET_WORDS = (
    r"pass(?:word|wd|phrase)s?|secrets?|credentials?|token|authorization|cookie|pwd|cv[cv]"
    r"|(?:api|access|private|secret|signing|encryption)[_-]?keys?"
)
_NAMED = re.compile(
    rf"(?P<name>{SECRET_WORDS})\d?(?P<closed>\\{{0,3}}[\"'])?\]?"
    r"(?P<sign>[ \t]{0,40}+(?:=>|:=|=(?!=)|:(?!:))[ \t]{0,40}+)",
    re.ASCII | re.IGNORECASE,
)
_QUOTE = re.compile(r"[bBfru]?(\\{0,3}[\"'])")
_IN_QUOTES = {
    quote: re.compile(rf"(?>(?:[^{quote}\\\r\n]|\\.){{0,{LONGEST_SECRET}}})") for quote in "'\""
}
_IN_ESCAPED_QUOTES = re.compile(rf"(?>(?:[^\\\r\n]|\\(?!\\{{0,2}}[\"'])){{0,{LONGEST_SECRET}}})")
_BARE = re.compile(rf"[^\s&;,)\"'`]{{0,{LONGEST_SECRET}}}+")
_SCHEME = re.compile(r"(?i:basic|bearer|token|digest) ")
_PLACEHOLDER = re.compile(
    r"(?:\[redacted\]|[*.…]+|x{3,}|<[\w -]*>?|%(?:s|\(\w*(?:\)s)?)|\$[A-Z_][A-Z0-9_]*|\$\(.*"
    r"|\$?\{\{.*|\$?\{(?:[A-Za-z_][\w.()\[\]'\"!:-]*)?\}|\$?\{[\w.]*[\[(]"
    r"|None|null|nil|undefined|[Tt]rue|[Ff]alse|[\[{(])[\]}.]*"
)
_SETTING = re.compile(r"(?:self|cls|this|os|settings|conf|config|args|options|process)\.[A-Za-z_]")
_EXPRESSION = re.compile(
    r"[A-Za-z_]\w*+(?:(?>(?:\.[A-Za-z_]\w*+)*)[(\[].*|(?>(?:\.[A-Za-z_]\w*+)+)\.?)"
)
_WORDS = re.compile(r"(?:[A-Za-z][a-z]{0,19}(?:[_/-][a-z]{1,20})*|[A-Z]{1,20}(?:_[A-Z]+)*)[.:!?]*")
_CREDENTIAL = re.compile(r"(?=.*\d)(?=.*[A-Za-z]).{6}|[A-Za-z0-9+/=]{24}")
# Names that are also ordinary words: a lexer has tokens, and a shell has a PWD.
_AMBIGUOUS = frozenset({"token", "pwd", "cookie", "credential", "credentials", "authorization"})

# All that is found here holds one of these, in some case. Most text holds none, and costs little.
_HINTS = re.compile(
    r"pass[wp]|pwd|pypi-|secret|sk[-_]|credential|cookie|cv[cv]|token|authorization|key|bearer "
    r"|://[^\s:/]{0,128}+:"
    r"|gh[pousr]_|github_pat_|glpat-|rk_|whsec_|xox|xapp-|a[ks]ia|aiza|ya29\.|npm_|hf_|eyj"
)


def may_hold_secret(text: str) -> bool:
    return _HINTS.search(text.lower()) is not None


def find(text: str, *, is_prose: bool) -> Iterator[Span]:
    """In prose and code, `password=word` may name a variable. In an error, it is the password."""
    if not may_hold_secret(text):
        return
    yield from (match.span() for match in _TOKEN.finditer(text))
    yield from (m.span(1) for m in _IN_URL.finditer(text) if not _PLACEHOLDER.fullmatch(m[1]))
    yield from (m.span(1) for m in _BEARER.finditer(text) if not _WORDS.fullmatch(m[1]))
    for key in _KEY.finditer(text):
        if first := _FIRST_LINES.match(text, *key.span(1)):
            yield first.span(1)
        yield from (match.span() for match in _LONG_LINES.finditer(text, *key.span(1)))
    yield from _named(text, is_prose)


def _named(text: str, is_prose: bool) -> Iterator[Span]:
    at = read = 0
    while label := _NAMED.search(text, at):
        at = label.end()
        if quote := _QUOTE.match(text, at):
            start, end = _quoted(text, quote)
            is_secret = not is_prose or _is_literal_secret(label, text[start:end])
        else:
            start = _after_scheme(text, at)
            # A harmless value may hold further names, which must not each read it to its end.
            end = _end(_BARE, text, start, start + 256 if start < read else len(text))
            is_secret = _is_bare_secret(label, text[start:end], text[end : end + 1], is_prose)
            if is_secret and not _PLACEHOLDER.fullmatch(text, start, end):
                end = _end(_BARE, text, start, len(text))
        read = max(read, end)
        if is_secret and start < end and not _PLACEHOLDER.fullmatch(text, start, end):
            yield start, end
            at = end


def _quoted(text: str, quote: re.Match[str]) -> Span:
    start = _after_scheme(text, quote.end())
    return start, _end(_IN_QUOTES.get(quote[1], _IN_ESCAPED_QUOTES), text, start, len(text))


def _after_scheme(text: str, at: int) -> int:
    return _end(_SCHEME, text, at, len(text))


def _end(pattern: re.Pattern[str], text: str, start: int, limit: int) -> int:
    match = pattern.match(text, start, limit)
    return match.end() if match else start


def _is_literal_secret(label: re.Match[str], value: str) -> bool:
    name = label["name"].lower()
    # In `input("Password: ")`, the quote ends a string.
    if len(value) < 4 or (not label["closed"] and value[0] in " ),;+.\"'"):
        return False
    if _CREDENTIAL.match(value[:256]) and " " not in value:
        return True
    return name not in _AMBIGUOUS and name not in value.lower()  # a label, or a variable's name


def _is_bare_secret(label: re.Match[str], value: str, after: str, is_prose: bool) -> bool:
    name, value = label["name"].lower(), value[:256]
    is_tight = label["sign"] == "="  # as in a URL, a connection string or an environment
    if _SETTING.match(value) or (name == "pwd" and value.startswith("/")):
        return False
    if (is_prose or not is_tight) and _EXPRESSION.fullmatch(value):
        return False
    if is_prose and value.isidentifier() and (after in (",", ")") or name in value.lower()):
        return False
    if _CREDENTIAL.match(value) or (label["closed"] and value[:1].isdigit()):
        return True
    if is_prose:
        return is_tight and name not in _AMBIGUOUS and len(value) >= 4
    if name == "authorization":
        return bool(_SCHEME.match(label.string, label.end()))
    before = label.string[max(label.start() - 8, 0) : label.start()]
    return is_tight and (name not in _AMBIGUOUS or before.endswith(("?", "&", "_", ";")))
