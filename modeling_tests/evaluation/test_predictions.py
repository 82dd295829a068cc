from datetime import datetime

import numpy as np
import pyarrow as pa
from meds import LabelSchema

from transformers_gloc.evaluation.predictions import prediction_table, read_predictions, write_predictions
from transformers_gloc.inference.batching import Point


def test_a_file_is_meds_labels_with_both_columns_that_meds_evaluation_reads(tmp_path):
    points = [Point(2, datetime(2024, 1, 1), True), Point(1, datetime(2024, 1, 2), False)]
    write_predictions(tmp_path, {"direct": {"mortality": prediction_table(points, np.array([0.75, 0.25]))}})
    assert [file.name for file in (tmp_path / "direct").iterdir()] == ["mortality.parquet"]
    table = read_predictions(tmp_path)["direct"]["mortality"]
    LabelSchema.validate(table.select(range(3)))
    assert table["predicted_boolean_value"].type == pa.bool_()
    assert table["predicted_boolean_probability"] == pa.chunked_array([[0.25, 0.75]], pa.float32())
