"""What the command prints and writes."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from neuralucb_jax._core import tuning
from neuralucb_jax._core.atomic import replacing
from neuralucb_jax._core.settings import describe
from neuralucb_jax._core.text import mean_and_error, table
from neuralucb_jax.offline import Estimate
from neuralucb_jax.offline.evaluation import ESTIMATED
from neuralucb_jax.policy.appraisal import Appraisal
from neuralucb_jax.policy.caution import MOST_SHARE
from neuralucb_jax.simulation.comparison import Comparison
from neuralucb_jax.simulation.rollout import Trace
from neuralucb_jax.tables.words import counted, listed

_DIRECT = "The direct method assumes the same, and its error leaves out the bias of its model of the rewards."


def final_regret(trace: Trace) -> dict[str, float | None]:
    """Returns the mean and the standard error over seeds of the final cumulative regret."""
    mean, stderr = mean_and_error(trace.cumulative_regret[:, -1])
    return {"regret_mean": number(mean), "regret_stderr": number(stderr)}


def number(value: float) -> float | None:
    """Returns a float, or None for a NaN or an infinity, which JSON cannot hold."""
    return float(value) if np.isfinite(value) else None


def numbers(estimate: Estimate) -> dict[str, float | None]:
    """Returns an estimate as a dict for JSON."""
    return {field: number(value) for field, value in estimate._asdict().items()}


def regret_table(results: dict[str, Any]) -> str:
    """Shows the results of `run`."""
    rows = [[name, *(_shown(value, ",.1f") for value in final.values())] for name, final in results["agents"].items()]
    return f"{_caption(results)}\n\n{table(['agent', 'regret', 'standard error'], rows)}"


def estimate_table(results: dict[str, Any]) -> str:
    """Shows the results of `evaluate`."""
    estimates = {"logging policy": {"second half": results["logged"]}, **results["agents"]}
    rows = [
        [name, method, *map(_shown, estimate.values(), (".4g", ".2g", ",.0f"))]
        for name, methods in estimates.items()
        for method, estimate in methods.items()
    ]
    header = ["agent", "method", "mean reward", "standard error", "effective samples"]
    return "\n\n".join([table(header, rows), *_caveat(results)])


def source_of_propensities(are_logged: bool) -> dict[str, str]:
    """Returns the JSON that marks estimated propensities."""
    return {} if are_logged else {"propensities": "estimated"}


def held_out(appraisal: Appraisal) -> dict[str, Any]:
    """Returns what `fit` found, as JSON."""
    estimates = {name: getattr(appraisal, name) for name in ("policy", "direct", "best_arm", "logging")}
    return {
        "rows": int(appraisal.logging.effective_sample_size),
        "best_arm_name": appraisal.best_arm_name,
        "methods": appraisal.methods,
        "warnings": appraisal.warnings,
        **{name: {**numbers(e), "interval": _interval(e)} for name, e in estimates.items() if e is not None},
    }


def fit_summary(results: dict[str, Any]) -> str:
    """Shows the results of `fit`."""
    discarded = results["discarded"]
    learned = (
        f"The policy chooses among {counted(len(results['arms']), 'arm')}, and has learned from "
        f"{counted(results['learned'], 'row')} of these logs with the {results['loss']} loss."
    )
    left_out = [f"It left out {counted(discarded, 'row')} of dropped arms."] * bool(discarded)
    rare = (
        f"These arms have too few rewards, and share at most {MOST_SHARE:.0%} of the choices until they have more: "
        f"{listed(results['on_trial'], 10)}. If one is a mistake, pass --drop-arm."
    )
    ending = "\n".join(
        [learned, *left_out, *results["notes"], *[rare] * bool(results["on_trial"]), results["exploration"]]
    )
    if (found := results["held_out"]) is None:
        return f"The logs have too few rows to say what the policy is worth.\n\n{ending}"
    method = "shrunk doubly robust" + ", estimated propensities" * bool(_caveat(results))
    policy, best_arm = ("direct method" if each == "direct" else method for each in found["methods"].values())
    labels = {
        "policy": ("this policy", policy),
        "direct": ("this policy", "direct method"),
        "best_arm": (f"best single arm, {found['best_arm_name']!r}", best_arm),
        "logging": ("logging policy", "observed"),
    }
    rows = [
        [*label, _shown(found[name]["value"], ".4g"), " to ".join(_shown(x, ".4g") for x in found[name]["interval"])]
        for name, label in labels.items()
        if name in found
    ]
    shown = table([f"on {found['rows']:,} held-out rows", "method", "mean reward", "95% interval"], rows)
    return "\n\n".join([shown, *found["warnings"], *_caveat(results), ending])


def write_run(folder: Path, results: dict[str, Any], agents: dict[str, Any], traces: dict[str, Trace]) -> None:
    """Writes the curves, the settings with the results, and the plot."""
    header = ["round", *(f"{name}_{part}" for name in traces for part in ("mean", "stderr"))]
    curves = (part for trace in traces.values() for part in mean_and_error(trace.cumulative_regret))
    columns = [np.arange(1, results["rounds"] + 1), *curves]
    with replacing(folder / "curves.csv") as file:
        formats = ["%d"] + ["%.8g"] * (len(header) - 1)
        np.savetxt(file, np.transpose(columns), formats, ",", header=",".join(header), comments="")
    settings = {name: describe("agent", agent) for name, agent in agents.items()}
    with replacing(folder / "results.json") as file:
        file.write(json.dumps({**results, "settings": settings}, indent=2).encode() + b"\n")
    Comparison({_caption(results): traces}).plot(folder / "regret.png")


def _caveat(results: dict[str, Any]) -> list[str]:
    return [f"{ESTIMATED} {_DIRECT}"] if "propensities" in results else []


def _interval(estimate: Estimate) -> list[float | None]:
    return [number(estimate.value + sign * tuning.INTERVAL_STDERRS * estimate.stderr) for sign in (-1, 1)]


def _caption(results: dict[str, Any]) -> str:
    sizes = (counted(results[f"{noun}s"], noun) for noun in ("arm", "feature", "round", "seed"))
    return f"{results['task']}: {', '.join(sizes)}"


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
