"""The answers a second of `gloc serve` for one client and for sixteen, on loopback.

    python benchmarks/serving.py RUN [--seconds 60] [--clients 16] [--direct]

Each client sends held-out records of the run, one request after another, and every answer is compared with the
pipeline's own. The clients run on the same machine as the server.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import psutil

from transformers_gloc import Run

CASES = 100
COLUMNS = ["time", "code", "numeric_value", "text_value", "unit", "range_low", "range_high", "end"]


def requests_of(run, explain):
    """Each request's body, with the answer that the pipeline gives for it alone."""
    ask, dataset = run.pipeline(), run.dataset
    task = next(iter(dataset.tasks))
    labels = dataset.labels(task, "held_out").slice(0, CASES)
    records, pairs = dict(dataset.records(labels["subject_id"])), []
    for row in labels.to_pylist():
        events, now = records[row["subject_id"]].select(COLUMNS).to_pylist(), row["prediction_time"]
        events = [event for event in events if (event["time"] or now) <= now]
        known = [{k: v for k, v in e.items() if v is not None or k == "time"} for e in events]
        body = json.dumps({"record": known, "task": task, "prediction_time": now, "explain": explain}, default=str)
        pairs.append((body.encode(), ask(**json.loads(body))))
    return pairs


def is_same(answer, expected):
    cited = [[item["events"] for item in each.get("evidence", [])] for each in (answer, expected)]
    return abs(answer["probability"] - expected["probability"]) < 1e-4 and cited[0] == cited[1]


def client(port, pairs, first, deadline):
    """The seconds, status and correctness of each request."""
    connection, results = HTTPConnection("127.0.0.1", port, timeout=60), []
    while (start := time.monotonic()) < deadline:
        body, expected = pairs[(first + len(results)) % len(pairs)]
        connection.request("POST", "/ask", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        answer = json.loads(response.read())
        results.append(
            (time.monotonic() - start, response.status, response.status == 200 and is_same(answer, expected))
        )
    return results


def measure(server, port, pairs, clients, seconds):
    start, cpu, memory = time.monotonic(), sum(server.cpu_times()[:2]), []
    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, port, pairs, 13 * index, start + seconds) for index in range(clients)]
        for _ in range(6):
            time.sleep(seconds / 6)
            memory.append(f"{server.memory_info().rss / 1e6:.0f}")
    latency, status, same = np.array([result for each in running for result in each.result()]).T
    rate, cpu = len(latency) / (time.monotonic() - start), sum(server.cpu_times()[:2]) - cpu
    median, slowest = 1000 * np.percentile(latency, [50, 99])
    print(
        f"{clients} at a time: {len(latency):,} answers, {rate:.1f} a second, {1000 * cpu / len(latency):.1f} ms of "
        f"the server's CPU each; median {median:.0f} ms, 99th percentile {slowest:.0f} ms; {(status != 200).sum()} "
        f"errors, {(same == 0).sum()} unlike the pipeline's; memory {', '.join(memory)} MB",
        flush=True,
    )
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--direct", action="store_true", help="ask for the probability alone, without evidence")
    arguments = parser.parse_args()
    pairs = requests_of(Run(arguments.run), not arguments.direct)
    print(f"{len(pairs)} records, of {np.mean([len(json.loads(body)['record']) for body, _ in pairs]):.0f} events each")
    command = [sys.executable, "-m", "transformers_gloc.cli", "serve", str(arguments.run), "--port", "0"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = int(re.search(r":(\d+)/", server.stdout.readline())[1])
            client(port, pairs, 0, time.monotonic() + 2)
            alone = measure(server, port, pairs, 1, arguments.seconds / 4)
            together = measure(server, port, pairs, arguments.clients, arguments.seconds)
            print(f"{together / alone:.1f} times the answers a second")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
