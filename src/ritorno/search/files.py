"""The files that scorers read, so that a resumed search can tell whether they have changed."""

from pathlib import Path

from ritorno.system.file_cache import CachedFile
from ritorno.text.files import FilePath, read_text

files_read: set[Path] = set()
"""The language models, lexicons and priors that this process has read."""


def read_scorer_file(path: FilePath) -> str:
    """Return the file's text, and note it in `files_read`. Of a CachedFile, the original is noted."""
    files_read.add(Path(path.filename if isinstance(path, CachedFile) else path).absolute())
    return read_text(path)
