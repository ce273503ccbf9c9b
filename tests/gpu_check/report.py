"""The check's report, in Markdown."""

import json
import statistics

from gapsum.training.reporting.metrics import read_metrics

# Of a start, these steps may still compile or fill caches.
_WARM_UP_STEPS = 3
_SHOWN_KERNELS = 20


def training_lines(run):
    metrics = run / "metrics.jsonl"
    return [line for line in read_metrics(str(metrics)) if "loss" in line] if metrics.exists() else []


def report_text(machine, parts, folder, stop_step, profiled_step):
    speed = _speed(parts, folder, stop_step, profiled_step)
    sections = [f"# GPU check\n\n{machine}", _outcomes(parts), speed, _kernels(folder)]
    if "benchmark" in parts:
        rows = [line for line in parts["benchmark"].lines() if line.startswith("|")]
        sections.append("## Beside transformers\n\n" + ("\n".join(rows) or "The benchmark gave no figures."))
    for part in parts.values():
        if part.problems:
            sections.append(
                f"## Failed: {part.title}\n\nThe end of `{part.log.name}`:\n\n```\n{part.end_of_log()}\n```"
            )
    return "\n\n".join(sections) + "\n"


def _table(*rows):
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def _outcomes(parts):
    def outcome(name, part):
        verdict = f"**Failed.** {' '.join(part.problems)}" if part.problems else "Passed."
        return f"{verdict} {part.lines()[-1].strip('= ')}" if name == "tests" and part.lines() else verdict

    rows = [(part.title, f"{part.seconds:.0f}", outcome(name, part)) for name, part in parts.items()]
    return _table(("Part", "Seconds, at most", "Outcome"), *rows)


def _speed(parts, folder, stop_step, profiled_step):
    """The second start is timed, before the profiler begins. If it has failed, the first is, beside the tests."""
    lines = training_lines(folder / "run")
    if not (steady := lines[stop_step + _WARM_UP_STEPS : profiled_step - 1] or lines[_WARM_UP_STEPS:stop_step]):
        return "## Pretraining\n\nThe run took too few steps for any figure."

    def median(key):
        return statistics.median(line[key] for line in steady)

    starts = [line for name in ("start", "resume") if name in parts for line in parts[name].lines()]
    announcements = [f"    {line}" for line in starts if line.startswith(("Starting", "Resuming", "Warning: The fast"))]
    table = _table(
        (f"Median of steps {steady[0]['step']} to {steady[-1]['step']}", ""),
        ("Tokens/s", f"{median('tokens_per_second'):,.0f}"),
        ("Seconds a step", f"{median('seconds_per_step'):.3f}"),
        ("MFU", f"{median('share_of_peak'):.1%}"),
        ("Waiting for data", f"{median('data_wait_share'):.1%}"),
        ("Peak memory", f"{max(line['memory_gb'] for line in lines):.1f} GB"),
    )
    shown = (line for line in lines if line["step"] in (1, stop_step, stop_step + 1, len(lines)))
    losses = ", ".join(f"{line['loss']:.3f} at step {line['step']}" for line in shown)
    return "\n\n".join(["## Pretraining", "\n".join(announcements), table, f"The loss is {losses}."])


def _kernels(folder):
    file = folder / "kernels.json"
    kernels = json.loads(file.read_text()) if file.exists() else []
    if not (total := sum(kernel["ms"] for kernel in kernels)):
        return "## The slowest kernels\n\nThe profiler recorded none."
    rows = [
        (f"{kernel['ms']:.1f}", f"{kernel['ms'] / total:.1%}", f"{kernel['calls']:g}", f"`{kernel['name'][:110]}`")
        for kernel in kernels[:_SHOWN_KERNELS]
    ]
    table = _table(("ms", "Share", "Calls", "Kernel"), *rows)
    return (
        f"## The slowest kernels\n\nAll kernels of a step take {total:,.0f} ms. `{file.name}` has the rest.\n\n{table}"
    )
