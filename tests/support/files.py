"""Small data in every format."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
from PIL import Image

FLAT = pa.table({"text": [f"row {n}, é" for n in range(50)], "id": range(50), "x": np.arange(50) / 7 + 0.1})


def _write_stream(rows, file):
    with pa.ipc.new_stream(file, rows.schema) as writer:
        writer.write_table(rows, 7)


WRITERS = {
    "parquet": lambda rows, file: pq.write_table(rows, file, 7),
    "arrow": lambda rows, file: pa.feather.write_feather(rows, str(file), chunksize=7),
    "arrows": lambda rows, file: _write_stream(rows, pa.OSFile(str(file), "wb")),
    "csv": lambda rows, file: pa.csv.write_csv(rows, pa.OSFile(str(file), "wb")),
    "tsv": lambda rows, file: pa.csv.write_csv(
        rows, pa.OSFile(str(file), "wb"), pa.csv.WriteOptions(delimiter="\t")
    ),
    "jsonl": lambda rows, file: file.write_text("".join(json.dumps(row) + "\n" for row in rows.to_pylist())),
    "txt": lambda rows, file: file.write_text("\n".join(rows["text"].to_pylist()), "utf-8"),
}


def write_images(folder, each=8):
    """Three classes of noisy images in several sizes. Returns the rows that they should give."""
    random, rows = np.random.default_rng(0), []
    for label, name in enumerate(["blue", "green", "red"]):
        (folder / name).mkdir(parents=True)
        for number in range(each):
            pixels = random.integers(0, 100, (2 + number % 2, 2 + number % 3, 3), np.uint8)
            pixels[..., 2 - label] += 150
            Image.fromarray(pixels).save(folder / name / f"{number:03}.png")
            rows.append({"image": pixels.tolist(), "label": label, "path": f"{name}/{number:03}.png"})
    return pa.Table.from_pylist(rows)


def bytes_in(content):
    """What `Location.write` was given, where that may be a function that yields pieces."""
    return b"".join(content()) if callable(content) else content
