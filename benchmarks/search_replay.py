"""Replay sweeps on the stored curves of `rate_tables`, and print how far each ends below the best cell, and its cost.

    python -m benchmarks.search_replay [--data DATA] [--seeds 0 1 2]

The decisions are raytrain's own `Sweep`. With `--data`, a cell that a sweep asks for and the table lacks is trained
and stored. A rate that TPE or random search draws is rounded to the nearest cell.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.rate_tables import GrowingTable
from raytrain.job.keys import RATES
from raytrain.job.rates import rate_at
from raytrain.search.rate_search import Rule
from tests.rigs.rate_tables import SETTINGS, Cell, Outcome, Table, replay

MOST_RUNS = 4.5
_SHIFTS = (-1, 0, 1)
"""The default rates were fitted to these tables, so searches are compared from a step to either side too."""
RULES = [
    Rule(),
    Rule(promoted=(4, 2)),
    Rule(diagonals=True),
    Rule(tries_higher=False),
    Rule(weighs_loss=False),
    Rule(probes_below=False),
]


def _shifted(table: Table, shift: int) -> Cell:
    encoder, head = table.setting.default
    return encoder + shift, head + shift


def _over_the_grid(table: Table, tune: dict[str, Any], start: Cell) -> Outcome:
    """These methods are told where the best cell lies: their space is the 5x5 grid around the first seed's."""
    sides = zip(*Table(table.name, 0).grid, strict=True)
    ends = [(min(places), max(places)) for places in sides]
    if tune["search"] == "grid":
        space = {
            key: {"grid": [rate_at(low + 1), rate_at(low + 2), rate_at(low + 3)]}
            for key, (low, _) in zip(RATES, ends, strict=True)
        }
    else:
        space = {key: {"log_uniform": list(map(rate_at, each))} for key, each in zip(RATES, ends, strict=True)}
    return replay(table, tune | {"space": space}, start, start)


def _left_out(outcomes: dict[Rule, list[Outcome]]) -> Iterable[Outcome]:
    """Each table under the rule that does best, within the budget, on the other settings."""
    for name in SETTINGS:

        def standing(rule: Rule, name: str = name) -> tuple[float, float]:
            others = [each for each in outcomes[rule] if each.table.name != name]
            return max(mean(each.cost for each in others), MOST_RUNS), mean(each.regret for each in others)

        yield from (each for each in outcomes[min(outcomes, key=standing)] if each.table.name == name)


def _show(title: str, outcomes: list[Outcome]) -> None:
    regrets = [mean(each.regret for each in outcomes if each.table.name == name) for name in SETTINGS]
    figures = f"{mean(regrets):5.2f} {max(regrets):6.2f} {max(each.regret for each in outcomes):6.2f}"
    print(f"{title:58}{figures} {mean(each.cost for each in outcomes):5.2f}  ", *(f"{each:5.1f}" for each in regrets))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=lambda given: Path(given).absolute(), help="the folder of data sets")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    tables = [GrowingTable(name, seed, options.data) for seed in options.seeds for name in SETTINGS]

    def rates(start: int, default: int, rule: Rule | None = None) -> list[Outcome]:
        """With the job's rates and the default rates moved by so many places."""
        return [
            replay(each, {"search": "rates"}, _shifted(each, start), _shifted(each, default), rule) for each in tables
        ]

    def other(**tune: str) -> list[Outcome]:
        return [_over_the_grid(table, tune, _shifted(table, shift)) for shift in _SHIFTS for table in tables]

    by_rule = {rule: [each for shift in _SHIFTS for each in rates(shift, shift, rule)] for rule in RULES}
    rows = {
        "train, with the default rates": [Outcome(table, table.setting.default, 1) for table in tables],
        "rates": rates(0, 0),
        "rates, the job's 30 times too low": rates(-3, 0),
        "rates, the job's 30 times too high": rates(3, 0),
        "rates, the defaults 30 times too low as well": rates(-3, -3),
        "rates, the defaults 30 times too high as well": rates(3, 3),
        "from three starts: rates": by_rule[Rule()],
        "TPE and ASHA": other(search="tpe"),
        "random search and ASHA": other(search="random"),
        "3x3 grid, in full": other(search="grid", scheduler="none"),
    }
    for rule in RULES[1:]:
        changed = (f"{name}={value}" for name, value in rule._asdict().items() if value != getattr(Rule(), name))
        rows[" ".join(changed)] = by_rule[rule]
    rows["the rule that is best on the other settings"] = list(_left_out(by_rule))
    print("Points below the best cell: the mean, the worst setting, the worst single sweep. Then the cost in runs,")
    print(f"and the points for each of {', '.join(SETTINGS)}.")
    for title, outcomes in rows.items():
        _show(title, outcomes)


if __name__ == "__main__":
    main()
