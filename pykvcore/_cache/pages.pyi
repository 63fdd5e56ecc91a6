"""Views of the fields in pages of records. Only compiled modules use it."""

from pykvcore._cache.records import RECORDS as RECORDS
