"""Time ampkit's guarded training step against its peers', and compare their peak memory.

    python scripts/benchmarks/benchmark.py [--json FILE] [--device cuda] [--only mdn_svs]

The peers (nnsvs, torchaudio and Coqui) are installed from PyPI, once, outside this environment.
Each contender runs in its own process. After a warm-up they take turns, so that each ratio compares
steps that ran moments apart. Run it on an idle machine. docs/performance.md has the results.

On a CPU, ampkit has glibc keep freed memory, so the peers get that too. It saves them time and can
cost them memory, so their fp32 also runs with glibc's defaults. Each ratio takes the better one.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import peers
import torch
from contenders import Contender, Entry
from workloads import WORKLOADS, seconds_of

from ampkit.errors import UsageError
from ampkit.precision.hardware import DTYPES, allow_tf32, choose_device, choose_precision

_WARM_UP, _LEAST_ROUNDS = 2, 5
_MATMUL_SIZE = {"cpu": 2048, "cuda": 8192}
_OURS = "ampkit"


def main() -> None:
    options = _parse()
    peers.fetch(options.peers)
    if options.fetch:
        return
    device = choose_device(options.device)
    precision = choose_precision("auto", device).name
    rate = matmul_rate(device, precision)
    results: dict[str, Any] = {"hardware": hardware(device) | {"matmul_gflops": rate / 1e9}}
    print(", ".join(f"{key}: {value}" for key, value in hardware(device).items()))
    print(f"A large matmul in {precision}: {rate / 1e9:,.0f} GFLOP/s.")
    for name in options.only:
        entries = _entries(name, device, precision, compiled=options.compile)
        result = race(entries, options.peers, options.seconds)
        results[name] = result
        flops = WORKLOADS[name].flops(WORKLOADS[name].size(device))
        result["matmul_share"] = flops / result["contenders"][_OURS]["seconds"]["median"] / rate
        print(table(name, result), flush=True)
        if options.json:
            options.json.parent.mkdir(parents=True, exist_ok=True)
            options.json.write_text(json.dumps(results, indent=2) + "\n")


def race(entries: dict[str, Entry], folder: Path, seconds: float) -> dict[str, Any]:
    """Time the entries in turn for about `seconds`, and compare ours with the peer's."""
    # Compile ampkit's kernels in another process, so that the compiler's memory is not counted.
    with Contender(entries[_OURS], folder) as compiling:
        compiling.warm_up(1)
    with ExitStack() as stack:
        runners = {name: stack.enter_context(Contender(x, folder)) for name, x in entries.items()}
        errors = {name: runner.warm_up(_WARM_UP) for name, runner in runners.items()}
        failures = {name: error for name, error in errors.items() if error}
        ours = entries[_OURS]
        fp32 = [name for name, x in entries.items() if x.peer and x.precision == "fp32"]
        fatal = failures.keys() & {_OURS, *fp32}
        if fatal:
            sys.exit("\n".join(f"{name} failed: {failures[name]}" for name in fatal))
        times: dict[str, list[float]] = {name: [] for name in runners if name not in failures}
        order, end = list(times), time.monotonic() + seconds
        while len(times[_OURS]) < _LEAST_ROUNDS or time.monotonic() < end:
            for name in order:
                times[name].append(runners[name].step())
            order.reverse()
        facts = {name: {"seconds": spread(x), **runners[name].facts()} for name, x in times.items()}
    workload = WORKLOADS[ours.workload]
    return {
        **compare(entries, times, {name: x["peak_mb"] for name, x in facts.items()}),
        "peer": f"{workload.package} {peers.VERSIONS[workload.package]}",
        "precision": ours.precision,
        "clips_by_frames": workload.size(torch.device(ours.device)),
        "rounds": len(times[_OURS]),
        "contenders": facts,
        "failures": failures,
    }


def compare(
    entries: dict[str, Entry], times: dict[str, list[float]], peaks: dict[str, float]
) -> dict[str, Any]:
    """Return the ratios that are published. Each is against the peer's best entry for it."""
    theirs = [name for name in times if entries[name].peer]
    fp32 = [name for name in theirs if entries[name].precision == "fp32"]
    rivals = {
        key: min(names, key=lambda name: statistics.median(times[name]))
        for key, names in (("vs_fp32", fp32), ("vs_best", theirs))
    }
    ratios = {
        key: spread([their / our for their, our in zip(times[name], times[_OURS], strict=True)])
        for key, name in rivals.items()
    }
    return {
        **{key: ratio["median"] for key, ratio in ratios.items()},
        "memory_ratio": peaks[_OURS] / min(peaks[name] for name in fp32),
        "quartiles": {key: ratio["quartiles"] for key, ratio in ratios.items()},
        "best_peer": rivals["vs_best"],
    }


def spread(values: Sequence[float]) -> dict[str, Any]:
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return {"median": median, "quartiles": [low, high]}


def matmul_rate(device: torch.device, precision: str) -> float:
    """Return the FLOP/s of the fastest of ten large matmuls."""
    allow_tf32(device, True)
    size = _MATMUL_SIZE[device.type]
    a, b, out = torch.randn(3, size, size, device=device, dtype=DTYPES[precision])
    return 2 * size**3 / min(seconds_of(lambda: torch.mm(a, b, out=out), device) for _ in range(10))


def hardware(device: torch.device) -> dict[str, Any]:
    cpu = torch.device("cpu")
    return {
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "cpu": torch.cpu.get_capabilities()["cpu_name"],
        "cpu_instructions": torch.backends.cpu.get_cpu_capability(),
        "cpu_has_bf16": not choose_precision("bf16", cpu).emulated,
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
    }


def table(name: str, result: dict[str, Any]) -> str:
    def cell(median: float, quartiles: Sequence[float], form: str) -> str:
        return f"{median:{form}} ({quartiles[0]:{form}} to {quartiles[1]:{form}})"

    clips, frames = result["clips_by_frames"]
    lines = [
        f"\n{name}: {clips} x {frames} frames, ampkit in {result['precision']}. "
        f"Medians of {result['rounds']} rounds, with quartiles.\n",
        "| Contender | Seconds a step | Peak MB | Parameters |\n|---|---|---|---|",
        *(
            f"| {who} | {cell(**x['seconds'], form='.3f')} | {x['peak_mb']:,.0f} "
            f"| {x['parameters']:,} |"
            for who, x in result["contenders"].items()
        ),
        "",
        *(f"{who} failed: {why}" for who, why in result["failures"].items()),
        *(f"{key}: {cell(result[key], x, '.2f')}" for key, x in result["quartiles"].items()),
        *(f"{key}: {result[key]:.2f}" for key in ("memory_ratio", "matmul_share")),
    ]
    return "\n".join(lines)


def _entries(name: str, device: torch.device, auto: str, *, compiled: bool) -> dict[str, Entry]:
    """List the contenders: ampkit in `auto`, and the peer in each natively supported precision."""
    ours, peer, on_cpu = Entry(name, str(device), auto), WORKLOADS[name].peer, device.type == "cpu"
    entries = {_OURS: ours}
    if compiled:
        entries[f"{_OURS}, compiled"] = ours._replace(overrides=("train.compile=true",))
    for precision in ["fp32"] if auto == "fp32" else dict.fromkeys(["fp32", auto, "fp16"]):
        if not choose_precision(precision, device).emulated:
            entry = ours._replace(precision=precision, peer=True, tuned=on_cpu)
            entries[f"{peer} {precision}"] = entry
    if on_cpu:
        entries[f"{peer} fp32, default malloc"] = entries[f"{peer} fp32"]._replace(tuned=False)
    return entries


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=45, help="timing budget per workload")
    parser.add_argument("--compile", action="store_true", help="also time train.compile=true")
    parser.add_argument("--peers", type=Path, metavar="DIR", default=peers.DEFAULT_FOLDER)
    parser.add_argument("--fetch", action="store_true", help="only install the peers")
    return parser.parse_args()


if __name__ == "__main__":
    try:
        main()
    except UsageError as error:
        sys.exit(str(error))
