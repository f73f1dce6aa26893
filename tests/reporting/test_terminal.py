"""The terminal's tables at 80 columns."""

import pytest

from harness.views.terminal.tables import print_display
from tests.internals import DisplayTable, Entry

LONG_NAME = "expected_attention temperature=0.5 repetition_penalty=1.2 budget=24"


@pytest.fixture
def printed(monkeypatch, capsys):
    """Prints a table, and gives the words of each of its lines."""
    monkeypatch.setenv("COLUMNS", "80")

    def printed(names, headings, rows):
        print_display(DisplayTable("table", "Title", names, headings, rows, ""))
        lines = capsys.readouterr().out.splitlines()
        assert max(map(len, lines)) <= 80
        return [line.split() for line in lines]

    return printed


def test_a_long_name_has_a_line_to_itself_above_its_figures(printed):
    lines = printed(["run"], ["throughput"] * 5, [[Entry(LONG_NAME), *[Entry("0.95", below="0.91 to 0.99")] * 5]])
    assert lines[-3:] == [LONG_NAME.split(), ["0.95"] * 5, ["0.91…0.99"] * 5]


def test_an_interval_stays_beneath_its_number_beside_a_name_on_two_lines(printed):
    lines = printed(["run"], list("abc"), [[Entry(LONG_NAME), *[Entry("17%", below="3% to 52%")] * 3]])
    assert [line[-3:] for line in lines[-2:]] == [["17%"] * 3, ["3…52%"] * 3]
    assert [word for line in lines[-2:] for word in line[:-3]] == LONG_NAME.split()


def test_no_name_or_number_is_cut_in_a_table_that_is_too_wide(printed):
    names = ["cache", "temperature", "repetition_penalty"]
    headings = [f"budget={budget}" for budget in (128, 256, 512, 1024, 2048)]
    row = [Entry(text) for text in ("expected_attention", "0.5", "1.2", "10.1%", "20.2%", "30.3%", "40.4%", "50.5%")]
    words = {word for line in printed(names, headings, [row]) for word in line}
    assert words >= {*names, *headings, *(entry.text for entry in row)}
