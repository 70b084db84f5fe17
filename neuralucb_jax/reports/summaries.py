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
    kind: str  # "intervals", "differences", "bars" or "curve"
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
    estimates += [*_simpler(found), ("logging policy", found["logging"], found.get("logged_cost"))]
    shown = _values(f"on {found['rows']:,} held-out rows", estimates, results)
    lead = _lead(found, "the logging policy", results)
    return [*lead, shown, *found["warnings"], *_caveat(results), *_curve(found, results), *ending]


def of_policy(results: dict[str, Any], rival: str) -> Summary:
    """Shows the results of `evaluate` for a saved policy."""
    their_cost = results["against"].get("cost", results.get("logged_cost"))
    estimates = [
        ("this policy", results, results.get("cost")),
        *_simpler(results),
        (rival, results["against"], their_cost),
    ]
    shown = _values(f"on {results['rows']:,} rows", estimates, results)
    ending = *_caveat(results), *_curve(results, results), *_shares("arm", "share of the choices", results["shares"])
    lead = _lead(results, rival, results)
    return [*lead[:2], _tolerance(results, rival), *lead[2:], shown, *results["warnings"], *ending]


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


def _simpler(found: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    """Lists the choices that ignore the context."""
    within = " within the budget" * ("best_mix" in found)
    rows = [(f"best single arm{within}, {found['best_arm_name']!r}", found["best_arm"], found["best_arm"].get("cost"))]
    if mix := found.get("best_mix"):
        shares = " and ".join(f"{share:.1%} {name!r}" for name, share in mix["shares"])
        rows.append((f"best fixed mix, {shares}", mix, mix["cost"]))
    return rows


def _lead(found: dict[str, Any], rival: str, results: dict[str, Any]) -> Summary:
    """Gives the decision with its reasons, and then says where the policy plays which arm."""
    arm, gain = f"the best single arm, {found['best_arm_name']!r}", found["from_best_arm"]
    advice = {"policy": "Ship this policy.", "arm": f"Ship {arm}.", "neither": f"Ship neither this policy nor {arm}."}
    first = f"{advice[found['decision']]} {_verdict('This policy', found, rival, results)}"
    first += " It exceeds its budget." * found.get("over_budget", False)
    second = _verdict("It", gain, arm, results)
    if gain["verdict"] != "better" and gain["difference_method"] != "direct":
        second += " The context shows no gain, so as far as these rows tell, one arm does as well."
        second += " But only the policy is known to be worth shipping." * (found["decision"] == "policy")
    second += f" {_verdict('That arm', found['best_arm'], rival, results)}" * (found["decision"] != "policy")
    rows = [
        [
            f"{s['where']}: arm {s['arm']}, {shown(s['difference'], '+.2g')}",
            _interval(s["difference_interval"], "+.2g"),
            f"{s['share']:.0%}",
        ]
        for s in found["segments"]
    ]
    points = [{"value": s["difference"], "interval": s["difference_interval"]} for s in found["segments"]]
    header = [f"where it mostly plays which arm, and its difference from {rival}", "95% interval", "of the rows"]
    return [first, second, *[Table(header, rows, "differences", points)] * bool(rows)]


def _verdict(subject: str, found: dict[str, Any], rival: str, results: dict[str, Any]) -> str:
    said = {"better": "is better than", "worse": "is worse than", "unknown": "is not yet known to differ from"}
    size, ends = shown(found["difference"], "+.3g"), _interval(found["difference_interval"], "+.3g")
    guessed = ", but only by the direct method" * (found["difference_method"] == "direct")
    return (
        f"{subject} {said[found['verdict']]} {rival}: its mean {_outcome(results)} differs by {size}, with a 95% "
        f"interval from {ends}{guessed}."
    )


def _tolerance(results: dict[str, Any], rival: str) -> str:
    loss = f"that this policy is more than {100 * results['margin']:g}% worse than {rival}"
    if results["not_worse"]:
        return f"These rows rule out {loss}."
    more = f" If it is not, about {results['rows_needed'] or 0:,} more rows would show that." * bool(
        results["rows_needed"]
    )
    return f"These rows do not rule out {loss}.{more}"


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
