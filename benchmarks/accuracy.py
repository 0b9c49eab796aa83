"""Score against time, for Maskwright and the baseline side by side. Run it with nothing else on the machine.

    python benchmarks/accuracy.py DATA --out runs/benchmark

It writes results.json, table.md and accuracy.png. Run again, it does only what results.json lacks.
"""

import argparse
import json
import shutil
from pathlib import Path
from statistics import mean

from sets import SETS, stage_images, timed

import maskwright


def measure(name: str, tool: str, minutes: float, seed: int, arguments: argparse.Namespace) -> dict:
    chosen = SETS[name]
    train, test = chosen.link(arguments.data, arguments.out)
    folder = arguments.out / f"{name}-{tool}-{minutes:g}-{seed}"
    shutil.rmtree(folder, ignore_errors=True)
    figures = {}
    if tool == "baseline":
        from baseline import run_baseline

        device = arguments.device
        run_baseline(
            train, test, chosen.ignore, 60 * minutes, seed, folder / "masks", device, bfloat16=device == "cuda"
        )
    else:
        options = ["--out", folder, "--time", f"{minutes}m", "--seed", seed, "--no-score", *chosen.flags]
        _, figures["seconds"], figures["gigabytes"] = timed("train", train, *options, "--device", arguments.device)
        staged = stage_images(test, folder / "images")
        timed("predict", folder, staged, "--out", folder / "masks", "--device", arguments.device)
    scores = maskwright.score(folder / "masks", test, ignore=chosen.ignore)
    return figures | {
        "miou": 100 * scores.miou,
        "score": 100 * (scores.classes[1].dice if chosen.by_dice else scores.miou),
    }


def grouped(results: list[dict]) -> dict[tuple, list[dict]]:
    groups = {}
    for row in sorted(results, key=lambda row: (list(SETS).index(row["set"]), row["tool"], row["minutes"])):
        groups.setdefault((row["set"], row["tool"], row["minutes"]), []).append(row)
    return groups


def table(results: list[dict]) -> str:
    def spread(rows: list[dict], key: str) -> str:
        values = [row[key] for row in rows]
        return f"{mean(values):.1f}" + (f" ({min(values):.1f} to {max(values):.1f})" if len(values) > 1 else "")

    lines = ["| Set | Tool | Budget | mIoU | Dice | Saved after | Peak memory |", "|---|---|---|---|---|---|---|"]
    for (name, tool, minutes), rows in grouped(results).items():
        cost = ["", ""]
        if tool != "baseline":
            cost = [f"{max(row['seconds'] for row in rows):.0f} s", f"{max(row['gigabytes'] for row in rows):.1f} GB"]
        dice = spread(rows, "score") if SETS[name].by_dice else ""
        lines.append(
            "| " + " | ".join([SETS[name].title, tool, f"{minutes:g} min", spread(rows, "miou"), dice, *cost]) + " |"
        )
    return "\n".join(lines) + "\n"


def plot(results: list[dict], path: Path) -> None:
    from matplotlib.figure import Figure

    groups = grouped(results)
    names = list(dict.fromkeys(name for name, _, _ in groups))
    ticks = sorted({minutes for _, _, minutes in groups})
    figure = Figure((3 * len(names), 3.2), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        for tool, style in (
            ("maskwright", {"color": "#0072b2", "marker": "o"}),
            ("baseline", {"color": "#d55e00", "marker": "s"}),
        ):
            points = [
                (key[2], mean(row["score"] for row in rows)) for key, rows in groups.items() if key[:2] == (name, tool)
            ]
            axes.plot([x for x, _ in points], [y for _, y in points], label=tool, **style)
            for x, y in points:
                axes.annotate(f"{y:.1f}", (x, y), (0, 6), textcoords="offset points", ha="center", fontsize=8)
        axes.set(
            title=SETS[name].title, xscale="log", xlabel="minutes", ylabel="Dice" if SETS[name].by_dice else "mIoU"
        )
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set_xlim(ticks[0] / 1.5, ticks[-1] * 1.5)
        axes.minorticks_off()
        axes.margins(y=0.15)
        low, high = axes.get_ylim()
        axes.set_ylim(low - 1.5, high + 1.5)  # Or a tenth of a point could fill the panel.
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds camvid, dubai-aerial, chase-db1 and isbi2012")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--minutes", nargs="*", type=float, default=[1, 5, 20])
    parser.add_argument("--baseline-minutes", nargs="*", type=float, default=[3])
    parser.add_argument("--seeds", type=int, default=3, help="for budgets of up to a minute")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    if arguments.device == "cuda":
        import torch

        if not torch.cuda.is_available():
            print("Skipped: there is no GPU.")
            return

    file = arguments.out / "results.json"
    results = json.loads(file.read_text()) if file.exists() else []
    budgets = [(m, "maskwright") for m in arguments.minutes] + [(m, "baseline") for m in arguments.baseline_minutes]
    for minutes, tool in budgets:  # The baseline is last: a command's peak memory starts at that of this process.
        for name in arguments.sets:
            for seed in range(arguments.seeds if minutes <= 1 else 1):
                job = {"set": name, "tool": tool, "minutes": minutes, "seed": seed}
                if not any(job.items() <= row.items() for row in results):
                    results.append(job | measure(name, tool, minutes, seed, arguments))
                    file.write_text(json.dumps(results, indent=1))
    (arguments.out / "table.md").write_text(table(results))
    plot(results, arguments.out / "accuracy.png")
    print(table(results))


if __name__ == "__main__":
    main()
