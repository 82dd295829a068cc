"""The files that show patients: their embeddings, and those who resemble a class without having its codes."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.preprocessing import normalize

CANDIDATE_SCHEMA = pa.schema(
    [("class", pa.string()), ("rank", pa.int64()), ("row", pa.int64()), ("similarity", pa.float32())]
)


def nearest_outsiders(embeddings: np.ndarray, members: np.ndarray, count: int) -> list[tuple[int, float]]:
    """The rows outside `members` with the greatest cosine to the members' mean, both taken from the mean of all."""
    centred = embeddings - embeddings.mean(axis=0)
    similarities = normalize(centred) @ normalize(centred[members].mean(axis=0, keepdims=True))[0]
    outsiders = np.flatnonzero(~members)
    nearest = outsiders[np.argsort(-similarities[outsiders], kind="stable")[:count]]
    return list(zip(nearest.tolist(), similarities[nearest].tolist(), strict=True))


def write_patients(
    folder: Path, patients: pa.Table, embeddings: np.ndarray, classes: dict[str, np.ndarray], candidates: int
) -> None:
    """`patients` has the columns that say who each row of `embeddings` is, and `classes` marks each one's members."""
    vectors = pa.FixedSizeListArray.from_arrays(embeddings.astype(np.float32).ravel(), embeddings.shape[1])
    pq.write_table(patients.append_column("embedding", vectors), folder / "embeddings.parquet")
    rows = [
        {"class": name, "rank": rank, "row": row, "similarity": similarity}
        for name, members in classes.items()
        for rank, (row, similarity) in enumerate(nearest_outsiders(embeddings, members, candidates), 1)
    ]
    found = pa.Table.from_pylist(rows, CANDIDATE_SCHEMA)
    for name in patients.column_names:
        found = found.append_column(name, patients[name].take(found["row"]))
    pq.write_table(found.drop_columns("row"), folder / "candidates.parquet")
