"""A pipeline with a random forecaster, over a vocabulary of common tests, treatments and diagnoses."""

import numpy as np

from modeling_tests import tiny
from transformers_gloc.models import EhrQuestionAnsweringPipeline, GlocEhrProcessor
from transformers_gloc.models.ehr_tasks import TaskSpec
from transformers_gloc.models.ehr_vocabulary import NUM_QUANTILES, Concept, EhrVocabulary
from transformers_gloc.models.forecast_targets import GRID_SIZE, HORIZONS, MILESTONES, ForecastTargets, Target

#: Each test's code, name, unit, least and greatest value, and reference range.
TESTS = [
    ("SODIUM", "Serum sodium", "mmol/L", 115, 165, 135, 145),
    ("K", "Serum potassium", "mmol/L", 2, 8, 3.5, 5),
    ("LACTATE", "Serum lactate", "mmol/L", 0.2, 15, 0.5, 2),
    ("LOINC/8867-4", "Heart rate", "/min", 30, 180, 60, 100),
    ("SYS", "Systolic blood pressure", "mmHg", 50, 220, 90, 140),
    ("DIA", "Diastolic blood pressure", "mmHg", 20, 130, 60, 90),
    ("MEAN", "Mean arterial pressure", "mmHg", 30, 150, 65, 110),
    ("PLATELETS", "Platelet count", "10*3/uL", 10, 800, 150, 400),
    ("HEMO", "Hemoglobin", "g/dL", 5, 18, 12, 17),
    ("T", "Temperature", "Cel", 33, 41, 36, 38),
    ("CREA", "Creatinine", "mg/dL", 0.2, 12, 0.5, 1.2),
    ("OXY", "Oxygen saturation", "%", 70, 100, 94, 100),
    ("GLU", "Glucose in serum", "mg/dL", 30, 600, 70, 110),
    ("UGLU", "Glucose in urine", "mg/dL", 0, 1000, 0, 15),
]
EVENTS = {
    "drug": ["Norepinephrine", "Vancomycin", "Heparin", "Insulin"],
    "procedure": ["Hemodialysis", "Mechanical ventilation", "Red blood cell transfusion"],
    "condition": ["Sepsis", "Pneumonia", "Heart failure", "Acute kidney failure", "Low back pain", "Gout"],
}
TASKS = {
    "mortality": tiny.QUESTION,
    "long_stay": "Will this hospital stay last 7 days or more?",
    "readmission": "Will this patient be readmitted within 30 days of discharge?",
}


def pipeline(tokenizer, in_stay=False):
    """Tests can be forecast for 7 days and other events for 5 years. Gout is too rare."""
    concepts = [Concept("MEDS_BIRTH", "Age", "demographic", "cohort", unit="")]
    concepts += [
        Concept(code, name, "measurement", "range", unit, None, *rest[2:]) for code, name, unit, *rest in TESTS
    ]
    concepts += [Concept(name.upper(), name, kind) for kind, names in EVENTS.items() for name in names]
    vocabulary = EhrVocabulary([*concepts, Concept("HOSPITAL_ADMISSION", "Admission", "visit")])
    vocabulary.quantiles[:], vocabulary.edges[:] = np.linspace(0, 10, NUM_QUANTILES), [1, 2, 200, 300]
    week, years = HORIZONS.index(168) + 1, HORIZONS.index(5 * 8766) + 1
    targets = [
        Target("test", c.name, c.code, [i], c.unit, week, True) for i, c in enumerate(concepts, 2) if c.range_high
    ]
    targets += [Target(kind, kind, kind, num_horizons=years) for kind in MILESTONES]
    targets += [
        Target(c.type, c.name, c.code, [i], num_horizons=years * (c.name != "Gout"))
        for i, c in enumerate(concepts, 2)
        if c.type in EVENTS
    ]
    grid = np.array(
        [np.linspace(18, 95, GRID_SIZE), *(np.linspace(*test[3:5], GRID_SIZE) for test in TESTS)], np.float32
    )
    usual_tests = np.broadcast_to(np.linspace(0.01, 0.99, 33, dtype=np.float32), (len(TESTS), week, 2, 33))
    usual_events = np.full((len(targets) - len(TESTS), years), 0.01, np.float32)
    forecasts = ForecastTargets(
        targets, vocabulary.num_concepts, np.arange(2, 2 + len(grid)), grid, in_stay, 500, usual_tests, usual_events
    )
    tasks = {name: TaskSpec(question) for name, question in TASKS.items()}
    processor = GlocEhrProcessor(tokenizer, vocabulary, 3, tasks=tasks, open_questions=False, forecasts=forecasts)
    model = tiny.model(processor, forecast_hidden_size=8, forecast_members=2)
    for member in model.model.forecaster.members:
        member.usual_hazards -= 4
    return EhrQuestionAnsweringPipeline(model, processor=processor)
