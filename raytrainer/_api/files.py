"""The public way to say how files are read."""

import pyarrow as pa

from raytrainer._data.options import Options
from raytrainer._data.sources import read_whole


class Files(Options):
    """Files as data, with what their paths leave open: the format, the columns, or how to read the cells."""

    def read(self) -> pa.Table:
        """All rows in one table, as training would see them. It needs no cluster."""
        return read_whole(self)
