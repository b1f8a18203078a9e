"""d2-syncbn report."""

import argparse
from pathlib import Path

from ...core.errors import InputError
from ...core.files import write_atomically
from ...recipe.settings import check_writable
from ..common import check_replaceable, note_written
from .formats import as_csv, as_latex, as_markdown, markdown_text
from .picture import draw_curves
from .rows import Row, group_runs
from .runs import LeftOut, read_run
from .tables import class_table, score_table

_FILES = ("report.md", "scores.csv", "scores.tex", "classes.csv", "classes.tex", "curves.png")


def run(args: argparse.Namespace) -> None:
    output = Path(args.output)
    check_writable(str(output), "--output")
    check_replaceable(output, _FILES)
    rows, notes = _read([Path(name) for name in args.runs])
    scores = score_table(rows)
    classes = class_table(rows)
    method = (
        "Each score is from a run's last evaluation, at the end of its training. A cell has the "
        "mean and the sample standard deviation over the runs."
    )
    tables = [as_markdown(table) for table in (scores, classes) if table.lines]
    report = "\n\n".join([method, *tables, *map(markdown_text, notes)]) + "\n"
    contents = [report, as_csv(scores), as_latex(scores), as_csv(classes), as_latex(classes)]
    encoded = [text.encode(errors="backslashreplace") for text in contents]
    output.mkdir(parents=True, exist_ok=True)
    for name, data in zip(_FILES, [*encoded, draw_curves(rows, scores.columns[0])]):
        write_atomically(output / name, lambda file, data=data: file.write(data))  # type: ignore[misc]
        note_written(output / name)
    print(f"{encoded[0].decode()}\nWrote {', '.join(_FILES)} to {output}.")


def _read(folders: list[Path]) -> tuple[list[Row], list[str]]:
    """The table's rows, and a sentence for each run that is left out."""
    runs = []
    notes = []
    for folder in folders:
        try:
            runs.append(read_run(folder))
        except LeftOut as reason:
            notes.append(f"{folder} is left out: {reason}.")
    if not runs:
        raise InputError("\n  ".join(["No run has finished with scores.", *notes]))
    rows, repeats = group_runs(runs)
    return rows, notes + repeats
