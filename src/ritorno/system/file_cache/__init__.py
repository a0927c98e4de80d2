"""Local copies of files on slow shared storage, for many jobs at once. docs/file-cache.md gives the guarantees."""

from ritorno.system.file_cache.cache import CleanupResult, FileCache
from ritorno.system.file_cache.cached_file import CachedFile
from ritorno.system.file_cache.instance import cf, configure, get_instance

__all__ = ["CachedFile", "CleanupResult", "FileCache", "cf", "configure", "get_instance"]
