import pytest

from onceproof.jobs.pipelines.judge.placeholders import holds_substance, is_placeholder


@pytest.mark.parametrize(
    "text",
    ["", " \n", "done", "Done!", "TODO", "# TODO: write the export", "...", "All done ✅", "n/a"],
)
def test_filler_is_a_placeholder(text):
    assert is_placeholder(text)


@pytest.mark.parametrize(
    "text",
    [
        "wrote 1,204 rows",
        "done\nreturn a + b",
        "Todo list exported",
        "done = None",
        "0",
        "}",
        "完成导出",
    ],
)
def test_one_real_line_makes_it_work(text):
    assert not is_placeholder(text)


def test_data_counts_only_if_it_says_something():
    assert all(map(holds_substance, [{"rows": 0}, {"mailed": True}, [["a.csv"]]]))
    assert not any(map(holds_substance, [None, {}, {"status": "ok"}, {"done": True}, {"rows": []}]))
