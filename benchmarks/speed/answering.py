"""The pipeline's direct answers, against the same backbone reading the record as text, and against separate calls.

Each side starts from the record's Arrow rows and runs in the same precision. Weights beyond the backbone's are random,
which a direct answer's time does not depend on. On a CPU, text is so slow that the peer reads fewer records: those of
middling length.
"""

from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path

import pyarrow as pa
import torch
from transformers import AutoModelForCausalLM

from transformers_gloc.models import EhrQuestionAnsweringPipeline, GlocEhrForCausalLM
from transformers_gloc.models.ehr_questions import fill_template
from transformers_gloc.training.baselines.text import serialize
from transformers_gloc.training.runner.workspace import Workspace
from transformers_gloc.training.trainers.precision import has_bf16

from .inputs import TASK, best_seconds, raw_records, workspaces

RECORDS, MAX_TOKENS, QUESTIONS = 32, 8192, 8
#: With some `questions`, the language model has templates that can be asked.
SETTINGS = ["backbone.max_steps=0", "questions.moments=200"]
CPU_PEER_RECORDS = {"every event": 2, "deduplicated": 8}


def untrained(workspace: Workspace, device: str, dtype: torch.dtype) -> EhrQuestionAnsweringPipeline:
    model = GlocEhrForCausalLM.from_backbone(workspace.backbone, **workspace.model_settings())
    model.model.selector.finding_text = workspace.processor.finding_text(model.config.local_text_tokens)
    return EhrQuestionAnsweringPipeline(model.to(dtype), processor=workspace.processor, device=device)


def every_event(record: pa.Table, names: dict[str, str]) -> str:
    """A short line an event, under its date."""
    lines, day = [], None
    for row in record.select(["time", "code", "numeric_value"]).to_pylist():
        time, value = row["time"] or datetime.min, row["numeric_value"]
        if day != (day := time.date()):
            lines.append(f"{day}:")
        lines.append(f"{time:%H:%M} {names[row['code']]}" + ("" if value is None else f" {value:g}"))
    return "\n".join(lines)


@torch.inference_mode()
def read_as_text(backbone: torch.nn.Module, workspace: Workspace, records: list, write: Callable) -> None:
    text = workspace.processor.format
    ids = text.tokenizer([write(*record) for record in records], add_special_tokens=False)["input_ids"]
    ask = [*text.encode("\n\n" + workspace.dataset.tasks[TASK].question), *text.after, *text.chain()]
    rows = [[*text.before, *row[: MAX_TOKENS - len(text.before) - len(ask)], *ask] for row in ids]
    # Padded on the right, the rows need no mask, and attention takes its fastest path.
    padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True).to(backbone.device)
    states = backbone.model(padded, use_cache=False).last_hidden_state
    backbone.lm_head(states[range(len(rows)), [len(row) - 1 for row in rows]]).tolist()


def against_text(workspace: Workspace, ask: EhrQuestionAnsweringPipeline, device: str) -> list[dict]:
    backbone = AutoModelForCausalLM.from_pretrained(workspace.backbone, dtype=ask.model.dtype).to(device)
    records, codes = (
        sorted(raw_records(workspace.dataset, RECORDS), key=lambda pair: len(pair[0])),
        workspace.dataset.codes(),
    )
    names = dict(zip(codes["code"].to_pylist(), codes["description"].to_pylist(), strict=True))
    writers = {
        "every event": lambda record, _: every_event(record, names),
        "deduplicated": lambda record, time: serialize(ask.processor.cut(record, time).events, workspace.vocabulary),
    }
    cases = [{"record": record, "prediction_time": time} for record, time in records]
    ours = best_seconds({"ours": lambda: ask(cases, task=TASK, explain=False)}, 3, device)["ours"] / len(cases)
    rows = []
    for kind, write in writers.items():
        count = CPU_PEER_RECORDS[kind] if device == "cpu" else len(records)
        job = partial(read_as_text, backbone, workspace, records[(len(records) - count) // 2 :][:count], write)
        peer = best_seconds({"peer": job}, 1 if device == "cpu" else 3, device)["peer"] / count
        what = f"Direct answer, against the backbone reading text ({kind})"
        rows.append({"what": what, "ours": ours, "peer": peer, "unit": "s a record", "ratio": peer / ours})
    return rows


def against_separate_calls(workspace: Workspace, ask: EhrQuestionAnsweringPipeline, recipe: str, device: str) -> dict:
    records, template = raw_records(workspace.dataset, 3), ask.processor.templates[0]
    cases = [{"question": fill_template(template, test, "low", 24)} for test in workspace.vocabulary.tests]
    cases = [{"task": TASK}, *cases[: QUESTIONS - 1]]
    jobs = {
        "ours": lambda: [ask(cases, record=r, prediction_time=t, explain=False) for r, t in records],
        "peer": lambda: [ask(case, record=r, prediction_time=t, explain=False) for r, t in records for case in cases],
    }
    seconds = {name: value / len(records) for name, value in best_seconds(jobs, 3, device).items()}
    what = f"{QUESTIONS} questions on a record, against separate calls (recipe {recipe})"
    return {"what": what, **seconds, "unit": "s", "ratio": seconds["peer"] / seconds["ours"]}


def compare(scratch: Path, device: str) -> list[dict]:
    rows, dtype = [], torch.bfloat16 if has_bf16() else torch.float32
    for recipe in ("smollm2", "cpu"):
        for records, workspace in workspaces(scratch, recipe, SETTINGS, "backbone", recipe).items():
            ask = untrained(workspace, device, dtype if recipe == "smollm2" else torch.float32)
            found = against_text(workspace, ask, device) if recipe == "smollm2" else []
            found.append(against_separate_calls(workspace, ask, recipe, device))
            rows += [{"records": records, **row} for row in found]
    return rows
