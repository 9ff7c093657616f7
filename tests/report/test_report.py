"""mode=report, the tables that it writes, and stored files that are old or damaged."""

import csv
import functools
import html
import io
import json
import operator
import random
import re
import shutil
from dataclasses import fields

import pytest
from made_up import Made, around, save, summary_of
from markdown_it import MarkdownIt
from support import ROOT, some

from trainspeed.errors import UsageError
from trainspeed.report import format as fmt
from trainspeed.report.page import render
from trainspeed.report.tables import as_csv, as_markdown
from trainspeed.results import summary as summaries
from trainspeed.results.metrics import Metrics
from trainspeed.results.ranking import summarise
from trainspeed.results.record import Record
from trainspeed.results.sweep import Entry, Manifest, Parity, load_sweep

FILES = ("results.json", "results.csv", "results.md", "report.html")


@pytest.fixture
def old(tmp_path):
    """A real sweep in format 1."""
    return shutil.copytree(ROOT / "tests/fixtures/sweep-v1", tmp_path / "old sweep é")


def test_a_format_1_sweep_still_gives_the_figures_that_it_gave(command, old):
    before = json.loads((old / "results.json").read_text())
    (old / "results.json").unlink()
    outcome = command("mode=report", f"path={old}")
    assert outcome.status == 0 and all((old / name).stat().st_size for name in FILES)
    after = json.loads((old / "results.json").read_text())
    for was, now in zip(before["rows"], after["rows"], strict=True):
        for name, value in was.items():
            assert now[name] == (pytest.approx(value) if "_ci" in name and value else value), name
    assert before.keys() <= after.keys() and after["conclusion"] in outcome.out


def test_a_single_run_is_a_sweep_of_one(command, old):
    trial = next(old.glob("*/1/result.json"))
    assert command("mode=report", f"path={trial}").status == 0
    [row] = json.loads(trial.with_name("results.json").read_text())["rows"]
    assert row["samples_per_s"] == json.loads(trial.read_text())["metrics"]["samples_per_s"]


@pytest.mark.parametrize(
    ("rounds", "extra", "status", "finding"),
    [
        (around(100), [], 0, "no clear change"),
        (around(80), [], 1, "regression"),
        (around(80), ["report.tolerance=0.3"], 0, "no clear change"),
        (around(150), [], 0, "improvement"),
        (["oom"], [], 1, "regression"),
        ([50], [], 2, "cannot tell"),
    ],
)
def test_exit_status_against_an_earlier_sweep(command, tmp_path, rounds, extra, status, finding):
    save(tmp_path / "before", Made("x=a", around(100)))
    save(tmp_path / "now", Made("x=a", rounds))
    outcome = command("mode=report", "path=now", "report.against=before", *extra)
    assert outcome.status == status and finding in outcome.out
    assert f">{finding}<" in (tmp_path / "now/report.html").read_text()
    assert not (tmp_path / "before/results.json").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("mode=report", "Add path=FOLDER"),
        ("mode=report path=nowhere", "is not a folder"),
        ("mode=report path=empty", "holds no result.json"),
        ("mode=report path=now report.against=", "is empty"),
        ("mode=report path=now report.against=nowhere", "is not a folder"),
        ("-m seed=1,2 report.against=now", "is for mode=report"),
        ("path=now", "data.path"),
    ],
)
def test_a_wrong_report_command(command, tmp_path, words, cause):
    save(tmp_path / "now", Made("x=a", around(100)))
    (tmp_path / "empty").mkdir()
    outcome = command(*words.split())
    assert outcome.status == 2 and cause in outcome.err and outcome.err.count("\n") == 1


@pytest.mark.parametrize("name", ["sweep.json", "*/parity.json", "*/1/result.json"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format_version": 1, "a', "damaged"),
        ('{"format_version": 1}', "damaged"),
        ('{"format_version": 99}', "newer"),
    ],
)
def test_a_damaged_file_is_named_and_earlier_results_are_kept(command, old, name, text, cause):
    file, results = next(old.glob(name)), (old / "results.json").read_bytes()
    file.write_text(text)
    outcome = command("mode=report", f"path={old}")
    assert outcome.status == 2 and str(file) in outcome.err and cause in outcome.err
    assert (old / "results.json").read_bytes() == results


def places(data, path=()):
    """Every value's path, without the many settings that no report reads."""
    items = data.items() if isinstance(data, dict) else enumerate(data[:2])
    for key, value in items:
        yield (*path, key)
        settings = path[:1] in (("config",), ("effective",)) and key not in READ
        if isinstance(value, (dict, list)) and not settings:
            yield from places(value, (*path, key))


READ = ("train", "layout", "parallel")
ODD = [None, "x", -1, 0, 10**400, 1.5, True, [], [None], ["x"], {}, {"a": 1}]


@pytest.mark.parametrize("name", some(["sweep.json", "*/parity.json", "*/1/result.json"], 3))
def test_a_value_of_the_wrong_shape_is_named_or_harmless(old, name):
    file, chance = min(old.glob(name)), random.Random(0)
    whole, refusals = file.read_text(), 0
    for *path, last in places(json.loads(whole)):
        for odd in chance.sample(ODD, 2):
            data = json.loads(whole)
            functools.reduce(operator.getitem, path, data)[last] = odd
            file.write_text(json.dumps(data))
            try:
                sweep = load_sweep(old)
                summary = summarise(sweep)
                render(summary, sweep), as_csv(summary), as_markdown(summary)
            except UsageError as error:
                assert file.name in str(error), (path, last, odd)
                refusals += 1
    assert refusals > 5


TEXTS = [
    "+a=1",
    "=cmd|' /C calc'!A0",
    "@x=-1",
    'a="b,c"\r\nd',
    "a=<b>*c*|`d`[e](f)_g_&amp;\\",
    "a=\x1b[2J[red]",
]


def test_csv_keeps_text_as_text_and_numbers_exact():
    summary = summary_of(*(Made([text], around(100 + n)) for n, text in enumerate(TEXTS)))
    rows = list(csv.DictReader(io.StringIO(as_csv(summary), newline="")))
    assert [row["overrides"] for row in rows] == [f"'{text}" for text in TEXTS[:3]] + TEXTS[3:]
    for cells, row in zip(rows, summary.rows, strict=True):
        assert float(cells["samples_per_s"]) == row.samples_per_s
        assert (float(cells["speedup_ci_low"]), float(cells["speedup_ci_high"])) == row.speedup_ci


@pytest.mark.parametrize("text", TEXTS)
def test_markdown_renders_text_as_it_was_typed(text):
    summary = summary_of(Made([text], around(200), "unchecked", text=text), Made("z=1", around(9)))
    page = MarkdownIt().enable(["table", "strikethrough"]).render(as_markdown(summary))
    cells = [html.unescape(cell) for cell in re.findall("<td[^>]*>(.*?)</td>", page)]
    assert (
        cells[1] == fmt.printable(" ".join(text.split())) and cells[cells.index("z=1") - 1] == "2"
    )
    plain = {"p", "pre", "code", "table", "thead", "tbody", "tr", "th", "td", "ul", "li"}
    assert set(re.findall(r"<(\w+)", page)) == plain


def test_the_terminal_obeys_neither_escapes_nor_markup(command, tmp_path):
    text = TEXTS[-1]
    save(tmp_path / "s", Made([text], around(200)), Made("a=1", ["failed"], text=text))
    out = command("mode=report", "path=s").out
    assert "\x1b" not in out and "Only one configuration can be recommended: a=\\x1b[2J[red]" in out


def test_numbers_keep_three_digits():
    shown = list(map(fmt.number, (None, 0.001234, 1.0, 99.97, 12345.6, 1e40)))
    assert shown == ["–", "0.00123", "1.00", "100", "12,346", "1.00e+40"]
    assert fmt.ratio(0.004, (0.003, 1.234)) == "0.004× [0.003, 1.23]"


def test_the_manual_has_every_stored_field():
    manual = (ROOT / "docs/results.md").read_text()
    stored = [Record, Metrics, Manifest, Entry, Parity]
    stored += [summaries.Summary, summaries.Row, summaries.Effect, summaries.ScalingPoint]
    assert [f.name for cls in stored for f in fields(cls) if f"`{f.name}`" not in manual] == []
