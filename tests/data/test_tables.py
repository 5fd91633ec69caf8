"""CSV, TSV and workbooks, as spreadsheets save them."""

import csv
import datetime
import gzip
import io
import json
import shlex
from pathlib import Path

import openpyxl
import pytest

from tests.data.corpora import INPUTS, exchange, learnt, shard, turns

HEADER = ["question", "answer"]
ROWS = [
    ["When, and where?", "At 9; upstairs, by the café."],
    ['"Hello", he said', "Two\nlines,\n\nand a gap"],
    ["007", "2.50"],
    ["'tis the dogs'", "C:\\new\\"],
    ["NA", " null | a\tb"],
]
EXPECTED = [exchange(*row) for row in ROWS]
TITLED = [["Chat", ""], ["Exported", "today"], ["", ""], ["QUESTION ", "Answer"], ROWS[0], ["", ""], [], *ROWS[1:]]


def table(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


SAVED = {
    "a.csv": table().encode(),
    "excel.CSV": table(delimiter=";").encode("utf-8-sig"),
    "mac.csv": table().replace("\r\n", "\r").encode(),
    "quoted.csv": table(quoting=csv.QUOTE_ALL).encode(),
    "pipes.csv": table(delimiter="|").encode(),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "').encode(),
    "escaped.csv": table(quoting=csv.QUOTE_ALL, doublequote=False, escapechar="\\").encode(),
    "a.tsv": table(delimiter="\t").encode(),
    "tabs.csv": table(delimiter="\t").encode(),
    "tabs.txt": table(delimiter="\t").encode(),
    "unicode.txt": table(delimiter="\t").encode("utf-16"),
    "declared.csv": ("sep=^\r\n" + table(delimiter="^")).encode("utf-8-sig"),
    "titled.csv": table(TITLED, delimiter=";").encode(),
    "indexed.csv": table([["", *HEADER, ""], *([index, *row, ""] for index, row in enumerate(ROWS))]).encode(),
    "joined.csv.gz": gzip.compress(b"".join(table([HEADER, row]).encode("utf-8-sig") for row in ROWS)),
    "a.xlsx": workbook(faq=[HEADER, *ROWS]),
    "titled.XLSX": workbook(faq=[[], *([None, *row] for row in TITLED)]),
    "sheets.xlsx": workbook(empty=[], one=[HEADER, *ROWS[:2]], two=[row[::-1] for row in [HEADER, *ROWS[2:]]]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_gives_the_same_conversations_however_it_is_saved(gabctl, name):
    Path(name).write_bytes(SAVED[name])
    assert learnt(gabctl, name, "--chat") == EXPECTED


@pytest.mark.parametrize("name", ["a.csv", "unicode.txt", "declared.csv", "titled.csv", "a.xlsx"])
def test_a_table_is_recognised_in_a_pipe(gabctl, name):
    assert learnt(gabctl, "-", "--chat", stdin=SAVED[name]) == EXPECTED


@pytest.mark.parametrize("flags", [(), ("--field", "text")])
def test_each_row_is_a_document(gabctl, flags):
    stories = [f'Sam said "hello" to fox {number}.' for number in range(3)]
    assert learnt(gabctl, INPUTS / "stories.csv", *flags) == stories
    assert learnt(gabctl, "-", *flags, stdin=(INPUTS / "stories.csv").read_bytes()) == stories


@pytest.mark.parametrize(
    ("content", "documents"),
    [
        ('text\nOne, two\n"Three; ""four"""\n', ["One, two", 'Three; "four"']),
        ("Story\n\nid,text\n1,code\n2,a\n", ["code", "a"]),
        ("id,text\n1,a,\n2,b,\n", ["a", "b"]),
        ("text,\na,a note\nb,\n", ["a", "b"]),
        ('id, text\n1,"a"\n2, b\0\n', ["a", "b\0"]),
        (",text\n0,a\n1,b\n", ["a", "b"]),
        ("id;text\n1;a, b, c\n2;d, e, f\n", ["a, b, c", "d, e, f"]),
        ("id,text\n1,a|b|c\n2,d|e|f\n", ["a|b|c", "d|e|f"]),
        ('text\tid\n"Go" he said\t1\n"open\t2\n', ['"Go" he said', '"open']),
        ("'id','text'\n'1','a, b'\n", ["a, b"]),
    ],
)
def test_the_header_settles_a_doubtful_dialect(gabctl, content, documents):
    Path("a.csv").write_text(content)
    assert learnt(gabctl, "a.csv") == documents


@pytest.mark.parametrize("prose", ["Story, part one\nOnce, long ago\n", "\tCode\n\tMore\n", "code,data\nand,more\n"])
def test_prose_is_not_taken_for_a_table(gabctl, prose):
    Path("a.txt").write_text(prose)
    assert learnt(gabctl, "a.txt") == [prose]


@pytest.mark.parametrize("name", ["unicode.txt", "a.csv"])
def test_no_block_boundary_changes_the_rows(gabctl, monkeypatch, name):
    text = table([HEADER, *ROWS * 30], delimiter="\t")
    Path(name).write_bytes(text.encode("utf-16" if name == "unicode.txt" else "utf-8"))
    for module in ("delimited", "sheets"):
        monkeypatch.setattr(f"gabctl.data.corpus.readers.{module}.BLOCK_BYTES", 101)
    assert learnt(gabctl, name, "--chat") == EXPECTED * 30


TICKETS = [["Ticket ID", "Customer wrote", "History", "Team", "Created at"], ["1", "Help, please", "new", "IT", "May"]]


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.jsonl"])
def test_the_error_for_unknown_columns_suggests_flags_that_work(gabctl, name):
    Path("a.csv").write_text(table([["Tickets, 2024"], *TICKETS], delimiter=";"))
    Path("a.xlsx").write_bytes(workbook(all=[["Tickets"], *TICKETS]))
    Path("a.jsonl").write_text(json.dumps(dict(zip(*TICKETS, strict=True))))
    message = shard(gabctl, name, "--chat", status=2).stderr
    assert "the fields are: Ticket ID, Customer wrote, History, Team, Created at" in message
    flags = shlex.split(message.partition("as in ")[2].partition(",")[0])
    assert learnt(gabctl, name, "--chat", *flags) == [exchange("Help, please", "IT")]
    assert "--reply-field Team" in shard(gabctl, name, "--chat", *flags[:3], "teams", status=2).stderr


def test_a_cell_may_hold_a_list_of_messages_or_a_verdict(gabctl):
    rows = [[json.dumps(turns(("user", "q"), ("assistant", reply))), reply == "a"] for reply in "ab"]
    Path("a.csv").write_text(table([["messages", "label"], *rows]))
    Path("a.xlsx").write_bytes(workbook(all=[["messages", "label"], *rows]))
    assert learnt(gabctl, "a.csv", "a.xlsx", "--chat") == [exchange("q", "a")] * 2


DAY = datetime.datetime(2024, 3, 1, 14, 5)
TYPED = [
    (3, "General", "3"),
    (0.1 + 0.2, "General", "0.3"),
    (0.00001, "General", "0.00001"),
    (123456789012, "General", "123456789012"),
    (2.5, "0.00", "2.50"),
    (2.567, "0.00", "2.567"),
    (0.07, "0%", "7%"),
    (1, "0%", "100%"),
    (0.125, "0.0%", "12.5%"),
    (-1234.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "-$1,234.50"),
    (9.9, "#,##0.00\\ [$€-407]", "9.90 €"),
    (1234, "00000", "01234"),
    (5551234, "000\\-0000", "555-1234"),
    (True, "General", "TRUE"),
    (DAY.date(), "mm-dd-yy", "2024-03-01"),
    (DAY.date(), "dd/mm/yyyy;@", "01/03/2024"),
    (DAY.date(), "[$-409]mmmm\\ d\\,\\ yyyy", "March 1, 2024"),
    (DAY, "yyyy-mm-dd hh:mm:ss", "2024-03-01 14:05:00"),
    (DAY.time(), "h:mm AM/PM", "2:05 PM"),
    (datetime.timedelta(hours=26, minutes=5), "[h]:mm", "26:05"),
    ("a_x000D_\nb", "General", "a\nb"),
]


def test_a_workbooks_cell_is_the_text_that_was_typed(gabctl):
    book = openpyxl.Workbook()
    book.active.append(HEADER)
    for row, (value, number_format, _) in enumerate(TYPED, 2):
        book.active.append(["q", value])
        book.active.cell(row, 2).number_format = number_format
    book.save("a.xlsx")
    assert learnt(gabctl, "a.xlsx", "--chat") == [exchange("q", text) for *_, text in TYPED]


def test_sheets_that_are_not_read_are_counted(gabctl):
    sheets = {
        "notes": [["Read me"]],
        "train": [HEADER, ROWS[0]],
        "Test": [HEADER, ROWS[1]],
        "hidden": [HEADER, ROWS[2]],
    }
    Path("a.xlsx").write_bytes(workbook(**sheets))
    assert learnt(gabctl, "a.xlsx", "--chat") == EXPECTED[:1]
    warning = gabctl("shard", "a.xlsx", "--chat", "-v", "out", "-o", "again", "-q").stderr
    assert all(f'"{title}"' in warning for title in ("notes", "Test", "hidden"))


def test_a_workbooks_test_sheet_is_what_val_holds_out(gabctl):
    Path("a.xlsx").write_bytes(workbook(train=[HEADER, *ROWS[:3]], test=[HEADER, *ROWS[3:]]))
    made = shard(gabctl, "a.xlsx", "--chat", "--val", "a.xlsx")
    assert (len(made.train), len(made.val)) == (3, 2)


def test_a_row_of_usual_words_is_no_header_and_a_table_above_the_header_is_counted(gabctl):
    above, below = "word,opposite\nhot,cold\nup,down\n", "question,answer\nin,out\n"
    Path("a.csv").write_text(above + below)
    assert "the fields are: word, opposite" in shard(gabctl, "a.csv", "--chat", status=2).stderr
    Path("a.csv").write_text(f"{above}\n{below}")
    assert shard(gabctl, "a.csv", "--chat").manifest.tally.left_out == {"above the header": 3}


GOOD = "question,answer\nq,a\n"
BAD = {
    "unquoted.csv": (GOOD + "Why, then?,a\n", "line 3: the row has 3 cells, but the header has 2"),
    "quote.csv": (GOOD + '"a\nb",c\n"Why" not,a\n', "line 5: a quote is out of place"),
    "unclosed.csv": (GOOD + 'q,"a\nq,b\n', "line 3: a quote is out of place"),
    "short.csv": (GOOD + "q\n", "line 3: the row has 1 cell"),
    "windows.csv": ((GOOD + "café,a\n").encode("cp1252"), "line 3: the byte 0xe9 is not valid UTF-8"),
    "empty-cell.csv": (GOOD + "q,\n", "line 3: a reply is empty"),
    "twice.csv": ("question,answer,Answer\nq,a,b\n", "two columns are named"),
    "headless.csv": ("Why?,Because\nHow?,Thus\n", "the fields are: Why?, Because"),
    "binary.csv": (SAVED["a.xlsx"], "binary"),
    "formula.xlsx": (workbook(faq=[HEADER, ["q", "#N/A"]]), 'sheet "faq", row 2: "answer" is #N/A'),
    "formula.csv": (GOOD + "q,#REF!\n", 'line 3: "answer" is #REF!'),
    "cut.xlsx": (SAVED["a.xlsx"][:-99], "damaged"),
    "empty.xlsx": (workbook(faq=[]), "empty"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_table_is_named_with_its_cause_or_skipped_and_counted(gabctl, name):
    content, cause = BAD[name]
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    Path("good.csv").write_text(GOOD)
    message = shard(gabctl, name, "--chat", status=2).stderr
    assert f"error: {name}" in message
    assert cause in message
    assert shard(gabctl, "good.csv", name, "--chat", "--skip-bad").manifest.skipped == 1
