import codecs
import json
import os
import tracemalloc

import pytest

from onceproof.jobs.pipelines.evidence import merge
from onceproof.jobs.pipelines.reports.errors import BadReport
from onceproof.jobs.pipelines.reports.reader import MIB, read_report


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "report.xml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_report(path, **options)

    return read


def outcomes(results):
    return {result.id: str(result.outcome) for result in merge(results)}


def suite(*cases, name="s"):
    return f'<testsuite name="{name}" tests="99" failures="0">{"".join(cases)}</testsuite>'


def case(name="t", inner="", classname="c", attributes=""):
    return f'<testcase classname="{classname}" name="{name}" {attributes}>{inner}</testcase>'


@pytest.mark.parametrize(
    ("inner", "attributes", "expected"),
    [
        ("", "", "passed"),
        ("<system-out>&lt;failure/&gt;</system-out>", 'status="run"', "passed"),
        ("<failure/>", 'status="passed"', "failed"),
        ("<skipped/><failure/>", "", "failed"),
        ("<error/><failure/><skipped/>", "", "error"),
        ('<skipped type="pytest.xfail"/>', "", "skipped"),
        ("<flakyFailure><stackTrace>x</stackTrace></flakyFailure><flakyError/>", "", "passed"),
        ("<rerun/>", "", "passed"),
        ('<skipped type="todo"/><failure/>', "", "skipped"),
        ("<failure/><rerunFailure/>", "", "failed"),
        ("<rerunError/>", "", "error"),
        ("", 'status="disabled"', "skipped"),
        ("", 'status="notrun" result="suppressed"', "skipped"),
        ("", 'status="failed"', "failed"),
    ],
)
def test_a_case_has_the_worst_outcome_that_it_holds(read, inner, attributes, expected):
    assert outcomes(read(suite(case(inner=inner, attributes=attributes)))) == {"c::t": expected}


def test_of_a_repeated_id_the_worst_outcome_wins(read):
    results = read(suite(case(), case(inner="<failure/>"), case()))
    assert len(results) == 3
    assert outcomes(results) == {"c::t": "failed"}


def test_cases_without_a_class_are_told_apart_by_their_suites(read):
    bare = '<testcase name="t"/>'
    report = f"<testsuites>{suite(suite(bare, name='b'), bare, name='a')}{bare}</testsuites>"
    assert list(outcomes(read(report))) == ["a::b::t", "a::t", "t"]


def test_an_error_outside_any_case_is_a_failure(read):
    assert "error" in outcomes(read(suite(case(), "<error>fixture broke</error>"))).values()


def test_ids_read_as_pytest_prints_them_and_do_not_name_the_checkout(read, tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "test_a.py").touch()
    report = suite(case(f"test_b[{tmp_path}/x.csv]", classname="tests.test_a.TestA"))
    assert list(outcomes(read(report, root=tmp_path))) == ["tests/test_a.py::TestA::test_b[x.csv]"]


@pytest.mark.parametrize(
    ("element", "place"),
    [
        (case("tests.test_a", '<error message="collection failure"/>', ""), "tests.test_a"),
        (case("a.test.js", "<error/>", "Test suite failed to run"), "a.test.js"),
        (case("src/a.test.ts", "<failure/>", "src/a.test.ts"), "src/a.test.ts"),
        (case("test/a.mjs", "<failure/>", "test"), "test/a.mjs"),
        (case("[build failed]", "<error/>", "shop/cart"), "shop/cart"),
    ],
)
def test_a_file_that_fails_to_load_is_recognised(read, element, place):
    [result] = read(suite(element))
    assert (result.load_failure, result.place) == (True, place)


@pytest.mark.parametrize("cause", ["build", "setup"])
def test_gotestsum_tells_of_a_package_that_does_not_compile_in_the_elements_text(read, cause):
    failure = f'<failure message="Failed" type="">FAIL&#x9;shop/cart [{cause} failed]</failure>'
    [result] = read(suite(case("TestMain", failure, ""), name="shop/cart"))
    assert (result.load_failure, result.place) == (True, "shop/cart")


def test_a_hook_that_jest_junit_writes_as_passed_has_failed(read):
    name = " Test execution failure: could be caused by test hooks like 'afterAll'."
    [result] = read(suite(case(name, classname=name, attributes='file="a.test.js"')))
    assert (result.outcome, result.place) == ("error", "a.test.js")


def test_a_failing_test_whose_title_ends_like_a_file_keeps_its_id(read):
    [result] = read(suite(case("parses a.js", "<failure/>", "test")))
    assert (result.id, result.load_failure) == ("s::parses a.js", False)


@pytest.mark.parametrize(
    ("mark", "codec", "declared"),
    [
        (codecs.BOM_UTF8, "utf-8", "UTF-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le", "UTF-16"),
        (codecs.BOM_UTF16_BE, "utf-16-be", "UTF-16"),
        (b"", "utf-16-le", "UTF-16"),
        (b"", "cp1252", "windows-1252"),
        (b"\r\n", "latin-1", "ISO-8859-1"),
    ],
)
def test_an_encoding_that_expat_knows_reads_like_utf8(read, mark, codec, declared):
    text = f'<?xml version="1.0" encoding="{declared}"?>\r\n{suite(case("café"))}\r\n'
    assert outcomes(read(mark + text.encode(codec))) == {"c::café": "passed"}


@pytest.mark.parametrize(
    ("codec", "declared", "cause"),
    [
        ("utf-16", "UTF-8", "not in the encoding that it declares"),
        ("utf-8", "utf-16", "not in the encoding that it declares"),
        ("gb18030", "GB18030", "encoding that cannot be read"),
        ("utf-8", "nonsense", "encoding that cannot be read"),
        ("cp1252", "UTF-8", "a byte that is not of its encoding .*line 2"),
        ("utf-32", "UTF-32", "a byte that is not of its encoding"),
    ],
)
def test_xml_that_expat_cannot_decode_is_refused_with_the_fix(read, codec, declared, cause):
    text = f'<?xml version="1.0" encoding="{declared}"?>\n{suite(case("café"))}'
    with pytest.raises(BadReport, match=f"{cause}.* write it as UTF-8"):
        read(text.encode(codec))


def test_json_is_read_in_utf16_and_refused_in_cp1252(read):
    text = '{"checks": [{"name": "café", "passed": true}]}'
    assert outcomes(read(text.encode("utf-16"))) == {"café": "passed"}
    with pytest.raises(BadReport, match=r"not valid UTF-8 at byte 25; .* write it as UTF-8"):
        read(text.encode("cp1252"))


@pytest.mark.parametrize("form", ["{}", "<![CDATA[{}]]>"])
def test_colour_codes_and_control_characters_in_output_do_no_harm(read, form):
    output = form.format("a\x1b&#x1B;&#27;&#0;\x00\uffffb")
    [result] = read(suite(case(inner=f"<failure>{output}</failure>")))
    assert outcomes([result]) == {"c::t": "failed"}
    assert result.detail == "a" + "\ufffd" * 6 + "b"


@pytest.mark.parametrize("illegal", ["&#27;", "\uffff"])
def test_a_control_character_across_two_blocks_does_no_harm(read, illegal):
    before, after = suite(case(inner="<failure>|</failure>")).split("|")
    assert outcomes(read(before.ljust(MIB - 2) + illegal + after)) == {"c::t": "failed"}


def test_a_folder_of_reports_is_read_whole_and_other_files_are_passed_over(tmp_path):
    (tmp_path / "module").mkdir()
    (tmp_path / "TEST-a.xml").write_text(suite(case("a")))
    (tmp_path / "module" / "TEST-b.xml").write_text(suite(case("b", "<failure/>")))
    (tmp_path / "failsafe-summary.xml").write_text("<failsafe-summary/>")
    (tmp_path / "a.txt").write_text("Tests run: 1")
    assert outcomes(read_report(tmp_path)) == {"c::a": "passed", "c::b": "failed"}

    (tmp_path / "TEST-c.xml").write_text(suite(case())[:-5])
    with pytest.raises(BadReport, match=r"TEST-c\.xml, that is cut short"):
        read_report(tmp_path)


def test_json_checks_are_read(read):
    checks = [{"name": "a", "passed": True}, {"name": "b", "passed": False, "detail": "1 != 2"}]
    results = read(codecs.BOM_UTF8 + json.dumps({"checks": checks}).encode())
    assert outcomes(results) == {"a": "passed", "b": "failed"}
    assert results[1].detail == "1 != 2"


BAD_REPORTS = {
    "is empty": " \n",
    "is cut short": suite(case(), case())[:-20],
    "is not well-formed": suite(case()) + suite(case()),
    "neither JUnit XML nor JSON": "5 passed",
    "its root is <html>": "<html/>",
    "entity definitions": '<!DOCTYPE t [<!ENTITY a "aa"><!ENTITY b "&a;&a;">]>' + suite("&b;"),
    "levels deep": "<testsuite>" * 1000,
    "element and attribute names": suite(*(f"<a{number}/>" for number in range(2000))),
    "encoding that cannot be read": '<?xml version="1.0" encoding="rot13"?><testsuite/>',
    "not valid JSON": '{"checks": [{"name": "a", "passed": true}',
    "neither true nor false": '{"checks": [{"name": "a", "passed": "false"}]}',
    'no "name" for check 1': '{"checks": [true]}',
    "key twice": '{"checks": [{"name": "a", "passed": false, "passed": true}]}',
    "not of the form": '{"passed": true}',
    "nested too deeply": "[" * 100_000,
    "JSON values": "[" + "[]," * 1_500_000,
}


@pytest.mark.parametrize("reason", BAD_REPORTS)
def test_a_bad_report_is_refused_with_its_reason(read, reason):
    with pytest.raises(BadReport, match=reason):
        read(BAD_REPORTS[reason])


def test_a_report_that_is_missing_too_large_or_endless_is_refused_unread(read, tmp_path):
    with pytest.raises(BadReport, match="was not written"):
        read_report(tmp_path / "none")
    with pytest.raises(BadReport, match="limit of 10 bytes"):
        read(suite(case()), limit=10)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(BadReport, match="not a regular file"):
        read_report(tmp_path / "pipe")


def test_a_long_failure_text_is_not_held_in_memory(tmp_path):
    path = tmp_path / "report.xml"
    path.write_text(suite(case(inner=f"<failure>{'word ' * 6 * MIB}</failure>")))
    tracemalloc.start()
    try:
        [result] = read_report(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.detail.startswith("word word")
    assert peak < 15 * MIB


def test_one_huge_tag_is_refused(read):
    with pytest.raises(BadReport, match="single tag"):
        read(suite(case("x" * 20 * MIB)))
