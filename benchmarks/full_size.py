"""Takes a few steps of every stage of recipes `qwen3` and `paper`, and prints each stage's speed and peak memory.

    python -m benchmarks.full_size SCRATCH [--speed]      at full size, on a GPU
    python -m benchmarks.full_size SCRATCH --layers 1     the same widths, on a CPU

Nothing is downloaded. The backbone has Qwen3-1.7B's shape and random weights, the patients are simulated, and a server
on loopback stands in for the LLM teacher. A random model never ends a completion, so GRPO is timed at its longest.
"""

import argparse
import json
import re
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

from transformers_gloc.data.simulator import simulate
from transformers_gloc.training.plan import plan
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner.run import run_recipe
from transformers_gloc.training.settings import Loop, Recipe
from transformers_gloc.training.trainers.loop import HISTORY_FILE

from .speed import print_row, run_all

QWEN3 = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
PAD, START, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
TEMPLATE = f"{START}user\n{{{{ messages[0].content }}}}{END}\n{START}assistant\n"
LOOPS = [name for name, section in Recipe() if isinstance(section, Loop)]
#: Enough for one step of each phase.
PHASES = {"local_alignment": 3, "sft": 2}


def write_backbone(folder: Path, hospital: Path, shape: dict) -> None:
    """Its tokenizer splits at words, as Qwen3's does, so that prompts and responses have about their real lengths."""
    words = ByteLevelBPETokenizer()
    words.train([str(hospital / "note.csv"), str(hospital / "concept.csv")], 4096, 1, False, [PAD, START, END])
    words.add_tokens(["Yes", "No"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words._tokenizer, pad_token=PAD, eos_token=END)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    Qwen3ForCausalLM(Qwen3Config(**shape, eos_token_id=tokenizer.eos_token_id)).bfloat16().save_pretrained(folder)


class StandInTeacher(BaseHTTPRequestHandler):
    """Cites the first findings of each record."""

    def do_POST(self) -> None:
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
        reply = "\n".join(
            ["Evidence:", *re.findall(r"(?m)^- .*", prompt)[:5], "", "Reasoning: These bear on the risk."]
        )
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

    def log_message(self, *arguments: object) -> None:
        return


@contextmanager
def teacher_url() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), StandInTeacher) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def shortened(steps: int, layers: int | None) -> list[str]:
    """A recipe cut to `steps` of each phase and, with `layers`, to what a CPU can do: its widths stay."""
    unsaved = "save_strategy: 'no', eval_strategy: 'no', load_best_model_at_end: false"
    settings = [f"{name}={{max_steps: {steps * PHASES.get(name, 1)}, trainer: {{{unsaved}}}}}" for name in LOOPS]
    settings += ["sft.soft_share=0.5", "distillation.encoders=2", "baselines.folds=2"]
    settings += [f"rationales={{examples: {2 if layers else 64 * steps}, tuning_examples: 2}}"]
    settings += ["evaluation={evidence_cases: 2, interventions: false, resamples: 10}"]
    if layers:
        settings += [f"{name}={{batch_size: 1, trainer: {{gradient_accumulation_steps: 1}}}}" for name in LOOPS]
        settings += [f"encoder.num_layers={layers}", f"interface.resampler_num_layers={layers}"]
        settings += ["grpo.max_completion_tokens=8"]
    return settings


def run_stages(hospital: Path, out: Path, recipe: Recipe) -> Iterator[dict]:
    """A row for each stage, with the examples a second of its loops. Its seconds include loading and saving."""
    for index, stage in enumerate(plan(recipe)):
        _reset_peak_memory()
        start = time.perf_counter()
        with redirect_stdout(sys.stderr):
            folder = run_recipe(None if index else hospital, out, recipe, stage).folder(stage)
        totals = [json.loads(file.read_text())[-1] for file in folder.rglob(HISTORY_FILE)]
        examples = sum(total["train_samples_per_second"] * total["train_runtime"] for total in totals)
        yield {
            "stage": stage,
            "seconds": time.perf_counter() - start,
            "steps": sum(total["step"] for total in totals),
            "rate": examples / sum(total["train_runtime"] for total in totals) if totals else None,
            "peak_gb": _peak_memory() / 1e9,
        }


def _reset_peak_memory() -> None:
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")


def _peak_memory() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path, help="a folder with room for ten checkpoints")
    parser.add_argument("--recipes", nargs="+", default=["qwen3", "paper"])
    parser.add_argument("--layers", type=int, help="of each network; also takes batches of 1 and short completions")
    parser.add_argument("--steps", type=int, help="of each phase of a stage: 5, or 1 with --layers")
    parser.add_argument("--speed", action="store_true", help="then run the comparisons of benchmarks/speed")
    arguments = parser.parse_args()
    device, layers = "cuda" if torch.cuda.is_available() else "cpu", arguments.layers
    if device == "cpu" and not layers:
        parser.error("There is no GPU. Give --layers 1 to run on the CPU.")
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    print(f"On {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}")
    print(f"{'recipe':8}{'stage':18}{'seconds':>9}{'steps':>7}{'rows/s':>9}{'peak GB':>9}")
    with TemporaryDirectory(dir=arguments.scratch) as folder, teacher_url() as url:
        hospital, backbone, out = (Path(folder) / name for name in ("hospital", "backbone", "run"))
        simulate(hospital, 30 if layers else 200)
        write_backbone(backbone, hospital, QWEN3 | ({"num_hidden_layers": layers} if layers else {}))
        settings = shortened(arguments.steps or (1 if layers else 5), layers)
        for name in arguments.recipes:
            recipe = load_recipe(name, settings, {"backbone": {"name": str(backbone)}, "rationales": {"url": url}})
            for row in run_stages(hospital, out, recipe):
                rate = f"{row['rate']:.2f}" if row["rate"] else ""
                figures = f"{row['seconds']:9.1f}{row['steps'] or '':>7}{rate:>9}{row['peak_gb']:9.1f}"
                print(f"{name:8}{row['stage']:18}{figures}", flush=True)
            shutil.rmtree(out)
    if arguments.speed:
        for row in run_all(arguments.scratch, device):
            print_row(row)


if __name__ == "__main__":
    main()
