"""Loading a finished model."""

from pathlib import Path

from safetensors import SafetensorError

from ..distributed import processes
from ..errors import InputError
from ..models import EhrQuestionAnsweringPipeline, GlocEhrForCausalLM, GlocEhrProcessor


def checkpoint_name(model: str | Path) -> str:
    """What `from_pretrained` takes for a checkpoint, a run's folder or a Hub repo."""
    name = str(Path(model) / "model") if (Path(model) / "model" / "config.json").is_file() else str(model)
    if fold := min(Path(name).glob("folds/*/model"), default=None):
        raise InputError(f"{model} is a cross-validation, with a model for each fold. Give one, such as {fold}.")
    if Path(name).exists() and not (Path(name) / "config.json").is_file():
        raise InputError(f"{model} holds no model. Give the `model` folder of a finished run.")
    return name


def load_pipeline(model: str | Path) -> EhrQuestionAnsweringPipeline:
    """The pipeline of a checkpoint, a run's folder or a Hub repo, run by the installed code and not the saved copy."""
    name = checkpoint_name(model)
    try:
        processor = GlocEhrProcessor.from_pretrained(name)
        loaded = GlocEhrForCausalLM.from_pretrained(name)
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{model} is no GLoC-EHR checkpoint, or a damaged one: {error}") from None
    return EhrQuestionAnsweringPipeline(loaded, processor=processor, device=processes().device)
