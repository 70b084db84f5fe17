"""What `fit` and `evaluate` report, as sentences and tables. The terminal and the HTML page show the same."""

from typing import Any, NamedTuple

from neuralucb_jax._core.text import table
from neuralucb_jax.offline.evaluation import ESTIMATED
from neuralucb_jax.policy.new_arms import MOST_SHARE
from neuralucb_jax.tables.words import counted, listed

MOST_LISTED = 10  # of the arms, and of the fields
_DIRECT = "The direct method assumes the same, and its error leaves out the bias of its model of the rewards."


class Table(NamedTuple):
    """A table, and the numbers with which a page plots it."""

    header: list[str]
    rows: list[list[str]]
    kind: str  # "intervals", "bars" or "curve"
    points: list[Any]  # for each row, an estimate, a share, or the estimates of a cost and a reward


Summary = list[str | Table]


def as_text(summary: Summary) -> str:
    """Lays a summary out for the terminal."""
    return "\n\n".join(part if isinstance(part, str) else table(part.header, part.rows) for part in summary)


def of_fit(results: dict[str, Any]) -> Summary:
    """Shows the results of `fit`."""
    learned = (
        f"The policy chooses among {counted(len(results['arms']), 'arm')}, and has learned from "
        f"{counted(results['learned'], 'row')} of these logs with the {results['loss']} loss."
    )
    left_out = [f"It left out {counted(results['discarded'], 'row')} of dropped arms."] * bool(results["discarded"])
    rare = (
        f"These arms have too few rewards, and share at most {MOST_SHARE:.0%} of the choices until they have more: "
        f"{listed(results['on_trial'], 10)}. If one is a mistake, pass --drop-arm."
    )
    notes = [learned, *left_out, *results["notes"], *[rare] * bool(results["on_trial"]), results["exploration"]]
    influences = [pair for pair in results["influences"] if pair[1] >= 0.005]
    ending = [
        *_shares("arm", "share of the choices", results["shares"]),
        *_shares("field", "choices that change if it is shuffled", influences),
        *notes,
    ]
    if (found := results["held_out"]) is None:
        return ["The logs have too few rows to say what the policy is worth.", *ending]
    estimates = [("this policy", found[name], found.get("cost")) for name in ("policy", "direct") if name in found]
    estimates += [(f"best single arm, {found['best_arm_name']!r}", found["best_arm"], None)]
    estimates += [("logging policy", found["logging"], found.get("logged_cost"))]
    shown = _values(f"on {found['rows']:,} held-out rows", estimates, results)
    verdict = _verdict(found, "the logging policy", results)
    return [shown, verdict, *found["warnings"], *_caveat(results), *_curve(found, results), *ending]


def of_policy(results: dict[str, Any], rival: str) -> Summary:
    """Shows the results of `evaluate` for a saved policy."""
    their_cost = results["against"].get("cost", results.get("logged_cost"))
    estimates = [("this policy", results, results.get("cost")), (rival, results["against"], their_cost)]
    shown = _values(f"on {results['rows']:,} rows", estimates, results)
    ending = *_caveat(results), *_curve(results, results), *_shares("arm", "share of the choices", results["shares"])
    return [_verdict(results, rival, results), shown, *results["warnings"], *ending]


def of_agents(results: dict[str, Any]) -> Summary:
    """Shows the results of `evaluate` for agents."""
    each = {"logging policy": {"held-out rows": results["logged"]}, **results["agents"]}
    found = [(name, method, estimate) for name, methods in each.items() for method, estimate in methods.items()]
    forms = {"value": ".4g", "stderr": ".2g", "effective_sample_size": ",.0f"}
    rows = [
        [name, method, *(shown(estimate[k], form) for k, form in forms.items())] for name, method, estimate in found
    ]
    header = ["agent", "method", "mean reward", "standard error", "effective samples"]
    return [Table(header, rows, "intervals", [estimate for *_, estimate in found]), *_caveat(results)]


def shown(value: float | None, form: str = ".4g") -> str:
    """Shows a number that may be None."""
    return "-" if value is None else format(value, form)


def _values(title: str, estimates: list[tuple[str, Any, Any]], results: dict[str, Any]) -> Table:
    weighted = "shrunk doubly robust" + ", estimated propensities" * ("propensities" in results)
    methods = {None: "observed", "direct": "direct method"}
    header = [title, "method", f"mean {_outcome(results)}", "95% interval"]
    rows = [
        [name, methods.get(e.get("method"), weighted), shown(e["value"]), _interval(e["interval"])]
        for name, e, _ in estimates
    ]
    if any(cost for *_, cost in estimates):
        header.append("mean cost")
        rows = [[*row, shown(cost and cost["value"], ".3g")] for row, (*_, cost) in zip(rows, estimates, strict=True)]
    return Table(header, rows, "intervals", [estimate for _, estimate, _ in estimates])


def _verdict(found: dict[str, Any], rival: str, results: dict[str, Any]) -> str:
    said = {"better": "is better than", "worse": "is worse than", "unknown": "is not yet known to differ from"}
    size, ends = shown(found["difference"], "+.3g"), _interval(found["difference_interval"], "+.3g")
    guessed = ", but only by the direct method" * (found["difference_method"] == "direct")
    return (
        f"This policy {said[found['verdict']]} {rival}: its mean {_outcome(results)} differs by {size}, with a 95% "
        f"interval from {ends}{guessed}."
    )


def _curve(found: dict[str, Any], results: dict[str, Any]) -> Summary:
    if "curve" not in found:
        return []
    rows = [
        [
            shown(p["budget"], ".3g"),
            shown(p["cost"]["value"], ".3g"),
            shown(p["reward"]["value"]),
            _interval(p["reward"]["interval"]),
        ]
        for p in found["curve"]
    ]
    limit = "no budget. Set one with --budget" if results["budget"] is None else f"a budget of {results['budget']:g}"
    header = ["budget", "mean cost", f"mean {_outcome(results)}", "95% interval"]
    limit += ", and exceeds it on these rows" * found["over_budget"]
    return [f"The policy has {limit}. Other budgets would give this.", Table(header, rows, "curve", found["curve"])]


def _shares(noun: str, meaning: str, shares: list[list[Any]]) -> Summary:
    rows = [[str(name), f"{share:.1%}"] for name, share in shares[:MOST_LISTED]]
    more = [f"There are {counted(len(shares) - len(rows), f'more {noun}')}, with less."] * (len(shares) > len(rows))
    return [Table([noun, meaning], rows, "bars", [share for _, share in shares[:MOST_LISTED]]), *more] if rows else []


def _outcome(results: dict[str, Any]) -> str:
    return "loss" if results["minimize"] else "reward"


def _interval(ends: list[float | None], form: str = ".4g") -> str:
    return " to ".join(shown(end, form) for end in ends)


def _caveat(results: dict[str, Any]) -> list[str]:
    return [f"{ESTIMATED} {_DIRECT}"] if "propensities" in results else []
