import os

import pytest
import yaml

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


@pytest.fixture(scope="session")
def processor():
    from modeling_tests import tiny

    return tiny.processor()


@pytest.fixture
def model(processor):
    from modeling_tests import tiny

    return tiny.model(processor)


@pytest.fixture(scope="session")
def tiny_recipe(tmp_path_factory):
    from modeling_tests import tiny

    path = tmp_path_factory.mktemp("recipe") / "tiny.yaml"
    path.write_text(yaml.safe_dump(tiny.RECIPE))
    return path


@pytest.fixture(scope="session")
def tiny_hospital(tmp_path_factory):
    from transformers_gloc.data.simulator import simulate

    folder = tmp_path_factory.mktemp("source") / "hospital"
    simulate(folder, 120)
    return folder


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory, tiny_hospital, tiny_recipe):
    """A finished run of a few steps a stage. Tests that change a run use `run_copy`."""
    from transformers_gloc.training.recipe import load_recipe
    from transformers_gloc.training.runner.run import run_recipe

    return run_recipe(tiny_hospital, tmp_path_factory.mktemp("run"), load_recipe(tiny_recipe))


@pytest.fixture
def run_copy(tiny_run, tmp_path):
    import shutil

    return shutil.copytree(tiny_run.out, tmp_path / "run")


@pytest.fixture(scope="session")
def smollm2():
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors", "*.txt"]
        )
    except OSError as error:
        pytest.skip(f"SmolLM2 could not be downloaded: {error}")
