import pytest

from onceproof.jobs.base.redaction import Redactor
from onceproof.jobs.pipelines.processes.output import Output

SECRET = "QZXJ-WVKQ-ZXJW"


def test_long_output_keeps_its_start_and_its_end_within_the_limit():
    output = Output(Redactor(), 2000)
    for block in (b"first\n", *[b"\xff" * 100_000] * 20, b"\nlast"):
        output.write(block)
    text = output.text()
    assert text.startswith("first\n")
    assert text.endswith("\nlast")
    assert "bytes left out" in text
    assert len(text.encode()) <= 2000


@pytest.mark.parametrize("shift", range(0, len(SECRET) + 1, 2))
def test_no_part_of_a_secret_survives_a_cut(shift):
    live = []
    output = Output(Redactor([SECRET]), 2000, live.append)
    data = b"." * shift + f"{SECRET}\n".encode() * 40_000 + b"." * shift
    for at in range(0, len(data), 250_001):
        output.write(data[at : at + 250_001])
        output.flush()
    output.close()
    assert "bytes left out" in "".join(live)
    assert not set("QZXJWVK") & set(output.text() + output.ending() + "".join(live))


def test_live_output_waits_for_the_rest_of_a_secret_and_of_a_character():
    live = []
    output = Output(Redactor([SECRET]), 2000, live.append)
    for byte in f"é\nkey {SECRET}".encode():
        output.write(bytes([byte]))
        output.flush()
    assert live == ["é\n"]
    output.close()
    assert "".join(live) == "é\nkey [redacted]"
