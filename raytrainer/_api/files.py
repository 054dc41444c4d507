"""The public class that describes data files."""

import pyarrow as pa

from raytrainer._data.options import Options
from raytrainer._data.sources import read_whole


class Files(Options):
    """Data files, with options for how to read them, such as the format, the columns and their types."""

    def read(self) -> pa.Table:
        """Returns all rows in one table, as training would see them. It needs no cluster."""
        return read_whole(self)
