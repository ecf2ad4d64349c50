"""The released commands print all that they did. Fields, columns, flags and remarks may be added."""

import csv
import json
import re

import pytest

from tests.released import transcripts

CASES = [
    pytest.param(case, id=f"{file.parent.name} {case.command}")
    for file in sorted(transcripts.HERE.glob("outputs/*/*.txt"))
    for case in transcripts.read(file)
]
# These hold sentences, which may be reworded.
PROSE = {"Text", "Detail"}


def narrowed(new, old):
    """`new` without the fields that `old` lacks, and with its wording."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {
            name: old[name] if name in PROSE and new[name] else narrowed(new[name], old[name])
            for name in old
            if name in new
        }
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return [narrowed(*pair) for pair in zip(new, old)]
    return new


def compare_json(new, old):
    """A submit line for memory has gained its unit."""
    old = re.sub(r'(gpus_minimum_memory = \d+)"', r'\1MB"', old)
    assert narrowed(json.loads(new), json.loads(old)) == json.loads(old)


def compare_csv(new, old):
    """Scripts count columns, so new ones come last."""
    assert new.count("<CR>") == old.count("<CR>")
    new, old = (csv.DictReader(text.replace("<CR>", "").splitlines()) for text in (new, old))
    assert new.fieldnames[: len(old.fieldnames)] == old.fieldnames
    rows = list(old)
    assert narrowed(list(new), rows) == rows


def compare_tables(new, old):
    """Each row of a table is there, with its cells in their order. Other lines are for people."""
    new, old = ([re.split(r" {2,}", line.strip()) for line in text.splitlines()] for text in (new, old))

    def holds(row, cells):
        rest = iter(row)
        return all(cell in rest for cell in cells)

    assert [cells for cells in old if len(cells) > 2 and not any(holds(row, cells) for row in new)] == []


def compare_names(new, old):
    assert set(old.split()) - set(new.split()) == set()


def compare_lines(new, old):
    """A series of an Xid has gained dcgm-exporter's two labels."""
    new = re.sub(r'err_code="\d+",err_msg="[^"]*",', "", new)
    assert set(old.splitlines()) - set(new.splitlines()) == set()


COMPARISONS = {
    "--help": compare_names,
    "configure": compare_names,
    "prometheus": compare_lines,
    "--json": compare_json,
    "--csv": compare_csv,
    "-csv": compare_csv,
}


@pytest.mark.parametrize("old", CASES)
def test_a_released_command(old, tmp_path, capsys):
    with transcripts.setting(tmp_path):
        new = transcripts.run(old.command)
    assert new.code == old.code, capsys.readouterr().err
    compare = next((c for word, c in COMPARISONS.items() if word in old.command.split()), compare_tables)
    compare(new.out, old.out)


@pytest.mark.parametrize(
    ("compare", "old", "grown", "broken"),
    [
        (
            compare_json,
            '[{"A": 1, "Text": "a"}]',
            '[{"B": 2, "A": 1, "Text": "b"}]',
            '[{"A": 2, "Text": "a"}]',
        ),
        (compare_json, '{"A": null}', '{"A": null, "B": 2}', '{"B": 2}'),
        (compare_csv, "A,B\n1,2\n", "A,B,C\n1,2,3\n", "A,C,B\n1,3,2\n"),
        (compare_csv, "A\n1\n2\n", "A,B\n1,0\n2,0\n", "A\n1\n"),
        (compare_tables, "a  b  c\n", "title\na  x   b  c\n", "a  c  b\n"),
        (compare_names, "--a --b", "--a --c --b", "--a --bb"),
        (compare_lines, "up 1\n", "new 0\nup 1\n", "up 0\n"),
    ],
)
def test_a_comparison_allows_growth_and_nothing_else(compare, old, grown, broken):
    compare(grown, old)
    with pytest.raises(AssertionError):
        compare(broken, old)
