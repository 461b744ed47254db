from optplan.display.text import Grid, as_text


def test_columns_line_up_and_names_are_not_markup():
    grid = Grid(("name", "rows"), "<>", [("[bold]:x:", "1"), ("用户", "10,000"), ("a\nb", "")])
    assert as_text([grid]).split("\n") == [
        "name         rows",
        "---------  ------",
        "[bold]:x:       1",
        "用户       10,000",
        "a\\nb",
    ]


def test_a_narrow_terminal_neither_wraps_nor_cuts(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setenv("FORCE_COLOR", "1")
    name = "long name " * 100 + "end"
    assert as_text([Grid(("name", "rows"), "<>", [(name, "1234")])]).split("\n")[2:] == [f"{name}  1234"]
