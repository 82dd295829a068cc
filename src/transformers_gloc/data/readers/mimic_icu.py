"""MIMIC-IV's `icu` module."""

from ..io.columns import Kind
from ..io.database import listed
from .mimic_tables import Module
from .results import with_comparator

TABLES = ("icustays", "chartevents", "inputevents", "outputevents", "procedureevents", "d_items")
# Most of the chart is nursing assessments, alarm limits and copies of laboratory results.
_CHART_CATEGORIES = ("Routine Vital Signs", "Respiratory", "Hemodynamics", "Neurological", "Pain/Sedation", "General")


def read(module: Module) -> None:
    module.lookup("d_items", itemid=Kind.CODE, label=Kind.TEXT, category=Kind.TEXT)
    if module.load("icustays", times="intime outtime", text="first_careunit", numbers="los?"):
        module.events("intime AS time, 'ICU_ADMISSION//' || first_careunit AS code, 'visit' AS type")
        module.derived(
            """intime AS time, outtime AS period_end, 'ICU_DISCHARGE' AS code, 'visit' AS type,
            los AS numeric_value, 'days' AS unit""",
            "outtime IS NOT NULL",
        )
        module.describe("'ICU_DISCHARGE'", "'Length of ICU stay'")
    _chart(module)
    if module.load("outputevents", times="charttime storetime?", text="itemid valueuom?", numbers="value"):
        module.events("""charttime AS time, storetime AS stored, 'SUBJECT_FLUID_OUTPUT//' || itemid AS code,
            'measurement' AS type, value AS numeric_value, valueuom AS unit""")
        module.describe("'SUBJECT_FLUID_OUTPUT//' || itemid", "label || ' output'", "d_items")
    period = "starttime endtime storetime?"
    if module.load("inputevents", times=period, text="itemid amountuom? rateuom?", numbers="amount rate?"):
        _period(module, "INFUSION_", "drug", "amount", "amountuom", "amount given")
        module.derived(
            """starttime AS time, endtime AS "end", 'INFUSION_START//' || itemid AS code, 'drug' AS type,
            rate AS numeric_value, rateuom AS unit""",
            "rate IS NOT NULL",
        )
        module.describe("'INFUSION_START//' || itemid", "label || ' infusion'", "d_items")
    if module.load("procedureevents", times=period, text="itemid valueuom?", numbers="value"):
        _period(module, "PROCEDURE//", "procedure", "CASE WHEN valueuom <> 'None' THEN value END", "valueuom", "done")
        module.derived(
            "starttime AS time, 'PROCEDURE//START//' || itemid AS code, 'procedure' AS type",
            "endtime > starttime + INTERVAL 1 MINUTE",
        )
        module.describe("'PROCEDURE//START//' || itemid", "label || ', started'", "d_items")


def _period(module: Module, prefix: str, kind: str, total: str, unit: str, wording: str) -> None:
    """The row's total, which is known only once its period has ended."""
    code = f"'{prefix}END//' || itemid"
    module.events(f"""starttime AS time, endtime AS period_end, storetime AS stored, {code} AS code, '{kind}' AS type,
        {total} AS numeric_value, CASE WHEN numeric_value IS NOT NULL THEN {unit} END AS unit,
        CASE WHEN endtime IS NULL THEN 'total of a period that has no end' END AS dropped""")
    module.describe(code, f"label || ', {wording}'", "d_items")


def _chart(module: Module) -> None:
    """Each item's first value in every `chart_hours`. Which value is first never depends on later ones."""
    if not module.load("chartevents", times="charttime storetime?", text="itemid value? valueuom?", numbers="valuenum"):
        return
    db, dropped = module.extract.db, "NULL"
    if hours := db.settings.chart_hours:
        db.run(f"""
            CREATE TABLE other_items AS SELECT itemid FROM d_items WHERE category NOT IN {listed(_CHART_CATEGORIES)};
            CREATE TABLE first_charted AS
            SELECT arg_min(source_row, (greatest(charttime, storetime), source_row)) AS first_row
            FROM chartevents ANTI JOIN other_items USING (itemid)
            GROUP BY subject_id, itemid, epoch_us(charttime) // {hours * 3_600_000_000}
        """)
        dropped = f"""CASE WHEN itemid IN (FROM other_items) THEN 'charted outside the categories read'
            WHEN source_row NOT IN (FROM first_charted) THEN 'charted again within {hours} hours' END"""
    module.events(f"""charttime AS time, storetime AS stored, 'LAB//' || itemid AS code, 'measurement' AS type,
        valuenum AS numeric_value,
        if(valuenum IS NULL, nullif(value, '___'), {with_comparator("value", "valuenum")}) AS text_value,
        valueuom AS unit, {dropped} AS dropped""")
    module.describe("'LAB//' || itemid", "label", "d_items")
