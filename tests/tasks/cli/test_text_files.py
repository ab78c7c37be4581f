import pytest

from onceproof.tasks.cli.arguments.options import read_text
from onceproof.tasks.cli.output.failures import BadUsage


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_body_that_speaks_of_an_encoding_is_read_as_utf8(tmp_path, encoding):
    body = "# Fix encoding: latin-1 Zürich\n"
    (tmp_path / "body.md").write_bytes(body.encode(encoding))
    assert read_text(str(tmp_path / "body.md")) == body


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        ("mail:1\r\n", "utf-16", "UTF-16"),
        ("mail:1\r\n", "utf-16-le", "UTF-16"),
        ("mail:1\r\n", "utf-16-be", "UTF-16"),
        ("mail:1\r\nété\r\n", "cp1252", "line 2 is not UTF-8"),
    ],
)
def test_another_encoding_is_refused_with_the_cause_and_the_fix(tmp_path, text, encoding, cause):
    (tmp_path / "keys").write_bytes(text.encode(encoding))
    with pytest.raises(BadUsage, match=f"keys: .*{cause}.* Save the file as UTF-8"):
        read_text(str(tmp_path / "keys"))
