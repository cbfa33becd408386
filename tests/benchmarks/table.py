"""The speed of every example and part, beside its fastest peer or its limit, in one table."""

import argparse
import contextlib
import fnmatch
import importlib.metadata
import io
import json
import os
import platform
from pathlib import Path

import numpy as np
from harness import Case, run_in_process, run_interleaved

PACKAGES = ("jax", "envpool", "ale-py", "stable-baselines3", "torch", "rlax", "evosax", "pillow")


def measure(case, rounds):
    if not isinstance(case, Case):
        return {"row": case[0], "input": case[1], "figures": case[2]()}
    with contextlib.redirect_stdout(io.StringIO()):
        run, sample_seconds = (
            (run_interleaved, 0.8) if case.use_subprocesses else (run_in_process, 0.3)
        )
        rates, startup = run(case.implementations, rounds, sample_seconds)
    rlkit_side, bare = np.array(rates.pop("rlkit")), rates.pop("bare", None)
    result = {
        "row": case.row,
        "input": case.input,
        "unit": case.unit,
        "rate": np.median(rlkit_side),
    }
    result["startup_seconds"] = startup["rlkit"]
    for name, peer_side in rates.items():
        result |= {"beside": name, "their_rate": np.median(peer_side)}
        result["ratio_quartiles"] = np.percentile(rlkit_side / peer_side, [25, 50, 75]).tolist()
    return result | ({"share_of_bare": np.median(rlkit_side / bare)} if bare else {})


def format_rate(rate):
    rate = float(f"{rate:.3g}")
    return f"{rate / 1e6:g}M" if rate >= 1e6 else f"{rate:,g}"


def format_row(result):
    if "figures" in result:
        return f"| {' | '.join(result.values())} | | | |"
    cells = [result["row"], result["input"], f"{format_rate(result['rate'])} {result['unit']}"]
    if "beside" in result:
        low, middle, high = result["ratio_quartiles"]
        cells.append(f"{result['beside']}: {format_rate(result['their_rate'])}")
        cells.append(f"{middle:.2f} ({low:.2f}-{high:.2f})")
    else:
        cells += ["", ""]
    cells.append(f"{result['share_of_bare']:.0%}" if "share_of_bare" in result else "")
    return f"| {' | '.join(cells)} |"


def main():
    # Imported here, so that each subprocess loads only what it needs.
    import baseline
    import jax
    import kernels
    import overheads
    import seeds
    import storage
    import training

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", default=["*"], help="names, or patterns: 'loss-*'")
    parser.add_argument("--quick", action="store_true", help="first inputs, 3 rounds, no tenfold")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--baseline", type=Path, help="a checkout, for the rows 'baseline-*'")
    args = parser.parse_args()
    if args.baseline and not (args.baseline / "rlkit").is_dir():
        parser.error(f"--baseline must be a checkout of rlkit, got {args.baseline}")

    rows = {}
    for case in (
        *training.list_cases(),
        *seeds.list_cases(),
        *kernels.list_cases(),
        *storage.list_cases(),
        *overheads.list_cases(),
        *(baseline.list_cases(args.baseline.resolve()) if args.baseline else ()),
    ):
        rows.setdefault(case[0], []).append(case)
    if unknown := [pattern for pattern in args.rows if not fnmatch.filter(rows, pattern)]:
        parser.error(f"no row matches {unknown[0]!r}; they are {', '.join(rows)}")
    chosen = [row for row in rows if any(fnmatch.fnmatch(row, x) for x in args.rows)]

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Peers share a GPU.
    setting = {"device": jax.devices()[0].device_kind, "cores": os.cpu_count()}
    setting |= {"python": platform.python_version()}
    setting |= {name: importlib.metadata.version(name) for name in PACKAGES}
    print(", ".join(f"{name} {value}" for name, value in setting.items()), end="\n\n")
    print(
        "| Row | Input | rlkit, a second | Beside | Ratio | Of bare envpool |\n" + "|---" * 6 + "|"
    )
    results = []
    for row in chosen:
        if args.quick and row.startswith("tenfold") and args.rows == ["*"]:
            continue
        for case in rows[row][: 1 if args.quick else None]:
            results.append(measure(case, args.rounds or (3 if args.quick else 5)))
            print(format_row(results[-1]), flush=True)
            if args.json:
                args.json.write_text(json.dumps({"setting": setting, "rows": results}, indent=2))


if __name__ == "__main__":
    main()
