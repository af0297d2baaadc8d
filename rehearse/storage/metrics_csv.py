"""A CSV file with a row for each logged step."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path

from rehearse.core.files import write_text_atomically

TRAINING_METRICS_FILENAME = "training_metrics.csv"
VALIDATION_METRICS_FILENAME = "validation_metrics.csv"


class MetricsCSV:
    """Appends across resumes, unlike Lightning's CSVLogger, which deletes an existing file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.columns: list[str] = []

    def read(self) -> list[dict[str, str]]:
        """Return the complete rows; a kill may have truncated the last. Empty if the file has another format."""
        if not self.path.exists():
            return []
        text = self.path.read_text(encoding="utf-8-sig", errors="replace")
        reader = csv.DictReader(text[: text.rfind("\n") + 1].splitlines(), restval="")
        if not reader.fieldnames or reader.fieldnames[0] != "step":
            return []
        return [row for row in reader if row["step"].isdecimal() and None not in row]

    def append(self, row: Mapping[str, float]) -> None:
        if new_columns := [name for name in row if name not in self.columns]:
            self.columns += new_columns
            self._rewrite(self.read())
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self.columns, lineterminator="\n").writerow(row)

    def drop_rows_after(self, step: int) -> None:
        """Remove the steps that a resumed run will repeat."""
        if rows := self.read():
            self.columns = list(rows[0])
            self._rewrite([row for row in rows if int(row["step"]) <= step])
        elif self.path.exists() and self.path.read_bytes().count(b"\n") > 1:  # a spreadsheet saved it differently
            self.path.replace(self.path.with_stem(f"{self.path.stem}_to_step_{step}"))

    def _rewrite(self, rows: list[dict[str, str]]) -> None:
        buffer = io.StringIO()
        writer = csv.DictWriter(buffer, self.columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write_text_atomically(self.path, buffer.getvalue())
