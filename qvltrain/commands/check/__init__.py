"""`qvltrain check`: read all the data, report on it, and train nothing."""

import logging
import sys
from pathlib import Path

from qvltrain.commands.check.page import render_page
from qvltrain.commands.check.report import Report, Table, build_report
from qvltrain.commands.check.settings import check_as_fit
from qvltrain.commands.check.survey import survey_data
from qvltrain.commands.targets import page_target, prepare_target
from qvltrain.config import Config
from qvltrain.errors import UserError

BAR_WIDTH = 30


def run_check(config: Config, html: str | Path | None = None) -> Report:
    """Raises UserError, once all is reported, if a bad row or a setting would stop training."""
    log = logging.getLogger("qvltrain")
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
    path = page_target(html or Path(config.output_dir) / "check.html")
    survey = survey_data(config)
    report = build_report(survey)
    _say(_as_text(report))
    prepare_target(path, "--html", (file.path for part in survey.parts for file in part.index.files))
    try:
        path.write_text(render_page(survey, report), encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(f"--html: cannot write {path}: {error.strerror}") from None
    _say(f"\nSample rows: {path}")
    if report.bad_rows and config.data.on_bad_row == "error":
        count = f"{len(report.bad_rows):,} bad row{'s' * (len(report.bad_rows) > 1)}"
        raise UserError(f"{count}; the first is {report.bad_rows[0]}. To leave them out, set data.on_bad_row=skip")
    if report.obstacles:
        raise UserError(report.obstacles[0])
    check_as_fit(survey)
    return report


def _say(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _as_text(report: Report) -> str:
    blocks = [_table_text(table) for table in report.tables]
    for title, lines in (("Warnings", report.warnings), ("Bad rows", report.bad_rows)):
        if lines:
            blocks.append("\n".join([title, *(f"  {_printable(str(line))}" for line in lines)]))
    return "\n\n".join(blocks)


def _table_text(table: Table) -> str:
    rows = [[_printable(cell) for cell in row] for row in [table.header] * bool(table.header) + table.rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    align = str.rjust if table.header else str.ljust
    lines = ["  ".join([row[0].ljust(widths[0]), *map(align, row[1:], widths[1:])]) for row in rows]
    for number, share in enumerate(table.bars, start=len(lines) - len(table.bars)):
        lines[number] += "  " + "#" * round(share * BAR_WIDTH)
    return "\n".join([table.title, *(f"  {line}".rstrip() for line in lines)])


def _printable(text: str) -> str:
    """Text from a data file must not steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
