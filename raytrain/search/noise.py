"""Whether the winner's lead survives a change of seed."""

import math
from statistics import mean, variance
from typing import Any

from raytrain.search.state import Ledger, Trial

_RIVALS = 3
# Student's t at 97.5%, for 1, 2, ... degrees of freedom; past the table it hardly falls.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13)


def contenders(ledger: Ledger) -> list[Trial]:
    ranking = [trial for trial in ledger.ranking() if trial.status != "failed"][:_RIVALS]
    return ranking if ranking and ranking[0].status == "finished" else []


def confirmation(ledger: Ledger) -> dict[str, Any] | None:
    """From the new seeds alone, since the winner was chosen for its luck on the first."""
    repeats = {
        contender.number: [
            each.curve[-1] for each in ledger.trials if each.confirms == contender.number and each.progress
        ]
        for contender in contenders(ledger)
    }
    merits = {number: [point.merit for point in points] for number, points in repeats.items() if len(points) > 1}
    if len(merits) < 2 or (winner := next(iter(repeats))) not in merits:
        return None
    rival = max(merits.keys() - {winner}, key=lambda number: mean(merits[number]))
    freedom = sum(len(each) - 1 for each in merits.values())
    pooled = sum(variance(each) * (len(each) - 1) for each in merits.values()) / freedom
    noise = _T[min(freedom, len(_T)) - 1] * math.sqrt(pooled * (1 / len(merits[winner]) + 1 / len(merits[rival])))
    lead = mean(merits[winner]) - mean(merits[rival])
    scores = [{"trial": number, "scores": [point.score for point in points]} for number, points in repeats.items()]
    return {"trials": scores, "rival": rival, "lead": lead, "noise": noise, "exceeds_noise": lead > noise}
