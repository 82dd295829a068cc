"""Check that meds-evaluation accepts a run's prediction files, and gives the scores that this package gives."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers_gloc.evaluation.metrics.scores import score_predictions
from transformers_gloc.evaluation.predictions import prediction_file, read_predictions

#: Its calibration error is left out, since its bins are equally wide and ours hold equally many cases.
THEIR_NAMES = {"auroc": "roc_auc_score", "auprc": "average_precision_score", "brier": "brier_score"}
TOLERANCE = 1e-6


def their_scores(cli: str, file: Path) -> dict[str, float]:
    with TemporaryDirectory() as scratch:
        out = Path(scratch) / "scores.json"
        command = [cli, f"predictions_path={json.dumps(str(file), ensure_ascii=False)}", f"output_file='{out}'"]
        finished = subprocess.run(command, capture_output=True, text=True)
        if finished.returncode:
            sys.exit(f"meds-evaluation refused {file}:\n{finished.stderr}")
        return json.loads(out.read_text())["samples_equally_weighted"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a run, or a folder of <system>/<task>.parquet")
    parser.add_argument("--cli", default="meds-evaluation-cli", help="its command, which may be in another environment")
    arguments = parser.parse_args()
    folder = arguments.folder / "predictions" if (arguments.folder / "predictions").is_dir() else arguments.folder
    if not any(folder.glob("*/*.parquet")):
        sys.exit(f"Error: {folder} holds no prediction files.")
    if shutil.which(arguments.cli) is None:
        sys.exit(f"Error: {arguments.cli} was not found. Run `pip install meds-evaluation`, or give --cli.")

    predictions, gaps = read_predictions(folder), []
    ours = {(row["system"], row["task"], row["metric"]): row["value"] for row in score_predictions(predictions, 0)}
    for system, tables in predictions.items():
        for task in tables:
            if (auroc := ours[system, task, "auroc"]) is None:
                print(f"{system}, {task}: skipped, as it lacks one of the outcomes")
                continue
            theirs = their_scores(arguments.cli, prediction_file(folder, system, task))
            gaps.append(max(abs(ours[system, task, metric] - theirs[name]) for metric, name in THEIR_NAMES.items()))
            print(f"{system}, {task}: AUROC {auroc:.6f} here, {theirs['roc_auc_score']:.6f} in meds-evaluation")
    if not gaps:
        sys.exit("Error: no file has both outcomes, so nothing was compared.")
    print(f"{len(gaps)} files accepted. The largest difference in AUROC, AUPRC or Brier score is {max(gaps):.1e}.")
    if not all(gap <= TOLERANCE for gap in gaps):
        sys.exit(f"Error: that is more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
