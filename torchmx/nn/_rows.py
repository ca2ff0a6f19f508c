"""The name under which pickles of format 2 hold an embedding's table."""

from torchmx.nn._embedding.table import RowTable as RowTable
