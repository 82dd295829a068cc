"""Setting the probability from which a checkpoint answers a task with Yes. It needs no torch."""

import json
from pathlib import Path

from ..errors import InputError
from ..folders import write_text


def set_threshold(model: Path, task: str, threshold: float) -> float:
    """Change the threshold of `task` in a checkpoint's folder, or in that of a run, and return the one that it had."""
    if not 0 < threshold < 1:
        raise InputError(f"A threshold is a probability between 0 and 1, such as 0.2 or 20%, and not {threshold:g}.")
    file = (model / "model" if (model / "model").is_dir() else model) / "processor_config.json"
    try:
        config = json.loads(file.read_text(encoding="utf-8"))
        tasks = config["tasks"]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{model} holds no GLoC-EHR model. Give a finished run, or a checkpoint's folder.") from None
    if task not in tasks:
        raise InputError(f"The model has no task {task!r}. Its tasks are {', '.join(tasks)}.")
    before, tasks[task]["threshold"] = tasks[task]["threshold"], threshold
    write_text(file, json.dumps(config, indent=2) + "\n")
    return before
