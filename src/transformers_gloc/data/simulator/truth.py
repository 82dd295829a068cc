"""The true risk of each case, and the planted causes that it has."""

import numpy as np
import pyarrow as pa

from .catalog import OUTCOMES, Catalog
from .stays import DAY, Stays


def truth_tables(catalog: Catalog, stays: Stays, person_ids: np.ndarray, visit_ids: np.ndarray) -> dict[str, pa.Table]:
    """`risks` has a row for each stay and task that applies to it; `causes` a row for each cause of such a case."""
    risks, causes = [], []
    for index, (task, outcome) in enumerate(OUTCOMES.items()):
        if task == "readmission":
            applies, time = ~stays.label("mortality"), stays.end
        else:
            applies, time = stays.end - stays.start >= 2 * DAY, stays.start + DAY
        cases = pa.table(
            {
                "subject_id": person_ids,
                "visit_id": visit_ids,
                "task": pa.repeat(task, len(time)),
                "prediction_time": pa.array(time, pa.timestamp("s")).cast(pa.timestamp("us")),
            }
        )
        outcomes = cases.append_column("risk", [stays.risks[:, index]]).append_column("label", [stays.label(task)])
        risks.append(outcomes.filter(applies))

        has = stays.conditions[:, catalog.condition_index([cause.condition for cause in outcome.causes])]
        stay, planted = np.nonzero(has & applies[:, None])
        described = pa.Table.from_pylist(
            [{"cause": cause.name, "log_odds": cause.log_odds, "codes": cause.codes} for cause in outcome.causes]
        ).take(planted)
        columns = [*cases.take(stay).columns, *described.columns]
        causes.append(pa.table(columns, names=cases.column_names + described.column_names))
    return {"risks": pa.concat_tables(risks), "causes": pa.concat_tables(causes)}
