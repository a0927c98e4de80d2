"""Detection of the columns that hold the recordings and the transcripts, in a table whose names are unusual."""

import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from ritorno.data.audio.files import is_audio_name
from ritorno.data.sources.manifest.json_lines import is_json
from ritorno.data.sources.manifest.paths import is_shard
from ritorno.data.sources.manifest.schema import ManifestSchema
from ritorno.data.sources.manifest.table import read_table_rows
from ritorno.system.errors import DataError
from ritorno.system.log import log
from ritorno.text.files import iter_nonblank_lines, read_text

_NUM_PROBES = 20
_OTHER_ROLES = re.compile("speaker|spk|client|gender|language|split", re.IGNORECASE)


def guess_columns(path: Path, given: Mapping[str, str]) -> dict[str, str]:
    """Return `given`, completed by each column that is the only candidate for the file, the id or the text.

    A role that stays ambiguous is left out, and the manifest's reader then refuses the table.
    """
    rows = _read_first_rows(path, given)
    if not rows or any(map(is_audio_name, rows[0])):  # A first row that names audio files is not a header.
        return dict(given)
    header = list(rows[0])
    known = _make_schema(given).match_columns(header)
    others = [column for column in header if column not in known.values()]
    files = [column for column in others if 2 * sum(is_audio_name(row[column]) for row in rows) > len(rows)]
    texts = [column for column in others if column not in files and not _OTHER_ROLES.search(column)]
    guessed = {}
    if "file" not in known and len(files) == 1:
        guessed["file"] = files[0]
    elif not (files or known.keys() & {"file", "id"}) and "text" in known and others:
        guessed["id"] = others[0]  # The audio files are then searched by this id.
    if "text" not in known and len(texts) == 1 and len(header) == 2:  # With more columns, it could be anything.
        guessed["text"] = texts[0]
    guessed = {role: column for role, column in guessed.items() if role not in given}
    for role, column in guessed.items():
        log.info("%s: the column %r is used as the %s.", path, column, role)
    return guessed | dict(given)


def _read_first_rows(path: Path, given: Mapping[str, str]) -> list[Mapping[str, Any]]:
    """Return the first rows of a table, or none for another format."""
    if not path.is_file() or path.name == "wav.scp" or path.suffix == ".zip" or is_shard(path.name):
        return []
    text = read_text(path)
    if is_json(text):
        return []
    for columns in given, {"id": _guess_first_column(text)}:  # The reader finds the header by a name that it knows.
        with suppress(DataError):
            rows = read_table_rows(text, str(path), _make_schema(columns))
            return [row.values for row in islice(rows, _NUM_PROBES)]
    return []


def _guess_first_column(text: str) -> str:
    """Return the first cell of the header, which is the line above the first audio file, or else the first line."""
    lines = [re.split(r"[\t,;|]", line) for _, line in islice(iter_nonblank_lines(text), _NUM_PROBES)]
    for above, cells in pairwise(lines):
        if any(is_audio_name(cell.strip(' "')) for cell in cells):
            return above[0]
    return lines[0][0] if lines else ""


def _make_schema(columns: Mapping[str, str]) -> ManifestSchema:
    return ManifestSchema(columns, {}, needs_audio=False, needs_text=False)
