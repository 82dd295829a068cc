"""A tiny vocabulary, model, record and recipe for the tests."""

from datetime import datetime, timedelta

import numpy as np
import torch

from transformers_gloc.models import GlocEhrConfig, GlocEhrForCausalLM, GlocEhrProcessor
from transformers_gloc.models.ehr_tasks import TaskSpec
from transformers_gloc.models.ehr_vocabulary import NUM_QUANTILES, Concept, EhrVocabulary
from transformers_gloc.training.tokenizer import train_tokenizer

START = datetime(2024, 3, 1, 8)
CUT = START + timedelta(hours=24)
QUESTION = "Will this patient die in hospital?"
TEMPLATES = [
    "Will {test} be {direction} in the next {horizon} hours?",
    "Will this patient's {test} be {direction} in the next {horizon} hours?",
]
BACKBONE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
}
EHR = {
    "ehr_description_size": 8,
    "ehr_hidden_size": 16,
    "ehr_value_size": 8,
    "ehr_num_hidden_layers": 1,
    "ehr_num_attention_heads": 2,
    "resampler_num_layers": 1,
    "resampler_num_heads": 2,
    "local_memory_size": 4,
    "local_text_tokens": 3,
    "use_mean_state": True,
    "use_pointer": True,
}
STEPS = {"max_steps": 3, "batch_size": 4, "checkpoints": 3, "bf16": False}
RECIPE = {
    "extends": "cpu",
    "backbone": {"hidden_size": 32, "num_layers": 2, **STEPS, "max_steps": 30},
    "descriptions": {"size": 16},
    "encoder": {"hidden_size": 16, "value_size": 8, **STEPS},
    "questions": {"moments": 40, "never_about": ["sodium", "platelet"]},
    "forecasting": {**STEPS, "hidden_size": 8, "moments_a_patient": 6, "min_patients": 5},
    "warmup": STEPS,
    "distillation": {**STEPS, "folds": 2},
    "interface": {
        "use_pointer": True,
        "global_memory_size": 2,
        "local_memory_size": 6,
        "global_layers": [0],
        "local_layers": [1],
    },
    "global_alignment": STEPS,
    "local_alignment": STEPS,
    "direct": STEPS,
    "rationales": {"examples": 24, "tuning_examples": 4},
    "sft": {**STEPS, "max_steps": 6, "soft_share": 0.5},
    "grpo": {**STEPS, "max_steps": 2, "batch_size": 2, "max_completion_tokens": 24},
    "baselines": {"folds": 2, "ehr_bert": None},
    "evaluation": {"evidence_cases": 8, "resamples": 20},
}


def vocabulary():
    """Every number is ranked against 0 to 10. Lactate has levels by cohort, and sodium by its reference range."""
    words = EhrVocabulary(
        [
            Concept("MEDS_BIRTH", "Age", "demographic", "cohort", unit=""),
            Concept("HOSPITAL_ADMISSION", "Admission", "visit"),
            Concept("LACTATE", "Lactate", "measurement"),
            Concept("LACTATE", "Lactate", "measurement", "cohort", unit="mmol/l"),
            Concept("SODIUM", "Sodium", "measurement"),
            Concept("SODIUM", "Sodium", "measurement", "range", unit="mmol/l", range_low=135, range_high=145),
            Concept("CULTURE", "Culture", "measurement"),
            Concept("CULTURE", "Culture, positive", "measurement", value="positive"),
            Concept("HEPARIN", "Heparin", "drug", "course"),
            *(Concept(name.upper(), name, "condition") for name in ("Sepsis", "Gout", "Anemia", "Asthma")),
        ]
    )
    words.quantiles[:] = np.linspace(0, 10, NUM_QUANTILES)
    words.edges[[2, 5, 7]] = [[30, 45, 80, 90], [0.5, 1, 3, 5], [125, 133, 146, 155]]
    return words


def processor(tokenizer=None, **settings):
    words = vocabulary()
    tokenizer = tokenizer or train_tokenizer([*words.typed_descriptions(), QUESTION, "Yes", "No"] * 2, 500)
    platt = {"direct": [0.5, -1.0], "reasoning": [0.7, -1.0]}
    task = TaskSpec(QUESTION, "admission", 24, [18, 30], 0.25, platt, is_calibrated=True)
    settings = {"global_memory_size": 3, "tasks": {"mortality": task}, "open_questions": False, **settings}
    settings = {"templates": TEMPLATES, "horizons": [6, 24], "template_prevalence": 0.2, **settings}
    return GlocEhrProcessor(tokenizer, words, **settings)


def model(processor, seed=0, **settings):
    torch.manual_seed(seed)
    tokenizer = processor.tokenizer
    ids = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = GlocEhrConfig(**{**BACKBONE, **EHR, **ids, **processor.model_settings(), "gate_init": 0.5, **settings})
    built = GlocEhrForCausalLM(config).eval()
    built.model.selector.finding_text = processor.finding_text(3)
    built.generation_config.max_new_tokens = 60
    return built


def event(hours, code, value=None, **columns):
    unit = {} if value is None else {"numeric_value": value, "unit": "mmol/L"}
    return {"time": START + timedelta(hours=hours), "code": code, **unit, **columns}


def record(seed=0):
    """A stay's first day, with more findings for a larger `seed`."""
    random = np.random.default_rng(seed)
    return [
        {"time": datetime(1950 + seed, 1, 1), "code": "MEDS_BIRTH"},
        event(0, "HOSPITAL_ADMISSION"),
        *(event(hours, "LACTATE", float(random.uniform(0, 8))) for hours in (1, 6, 20)),
        event(2, "SODIUM", float(random.uniform(120, 160))),
        *(event(3, code) for code in ["HEPARIN", "SEPSIS", "GOUT", "ANEMIA", "ASTHMA"][: 1 + seed % 5]),
    ]
