"""Made-up rows in the layouts of eICU and PhysioNet 2019."""

from transformers_gloc.data.readers import physionet2019
from transformers_gloc.data.readers.mapping.language import load_mapping


def eicu_stay(number, discharged=5000, status="Alive", age=60):
    unused = "ethnicity admissionheight admissionweight hospitaladmitsource unitadmitsource unitstaytype"
    return {
        **{"patientunitstayid": number, "uniquepid": f"002-{number}", "age": age, "gender": "Female"},
        **{"hospitaladmitoffset": -30, "hospitaldischargeoffset": discharged, "hospitaldischargestatus": status},
        **{"unittype": "MICU", **dict.fromkeys(unused.split())},
    }


def write_sepsis_record(path, hours):
    static = {"Age": 64.2, "Gender": 1, "Unit1": 0, "Unit2": 1, "HospAdmTime": -3.5, "SepsisLabel": 0}
    empty = dict.fromkeys(load_mapping(physionet2019.MAPPING).tables["hours"].columns, "NaN") | static
    rows = [empty | {"ICULOS": hour} | values for hour, values in enumerate(hours, 1)]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join("|".join(map(str, cells)) + "\n" for cells in [empty, *(row.values() for row in rows)]))
