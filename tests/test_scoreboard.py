"""The scoreboard's table shows each loss."""

from scoreboard import DURATION, SCORE, THROUGHPUT, Side, table


def test_each_row_gets_its_change_and_its_verdict():
    rows = {
        ("a", SCORE): ([70.0, 70.4], [68.1], "-2.1 | **LOSS**"),
        ("b", SCORE): ([70.0], [69.5], "-0.5 | worse, within noise"),
        ("c", SCORE): ([70.0], [72.0], "+2.0 | gain"),
        ("d", THROUGHPUT): ([4.0], [3.0], "-25% | **LOSS**"),
        ("e", DURATION): ([4.0], [3.0, 3.0, 9.0], "-25% | gain"),
        ("f", DURATION): ([4.0], [5.0], "+25% | **LOSS**"),
        ("g", DURATION): ([4.0], [], "fails |  | **LOSS**: a command failed"),
    }
    sides = (Side("", None, None, {key: row[at] for key, row in rows.items()}) for at in range(2))
    for line, (*_, ending) in zip(table(*sides).splitlines()[2:], rows.values(), strict=True):
        assert line.endswith(f"{ending} |")
