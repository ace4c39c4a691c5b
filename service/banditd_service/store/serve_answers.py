"""What comes out of lua/serve.lua. None stands for an item that was refused before it went in."""

from functools import lru_cache

from banditd_service.domain.errors import DecisionNotFound
from banditd_service.domain.traffic import Decision, Outcome, Reason, Receipt
from banditd_service.store.handle import Handle
from banditd_service.store.ids import IdFields
from banditd_service.store.serve_jobs import REFUSED

REUSED = "reused"  # the whole answer to a job whose request id had other arguments

_UNCOUNTED = {"f": Reason.FORCED, "h": Reason.PAUSED, "c": Reason.CONCLUDED}
_OUTCOMES = {"R": Outcome.RECORDED, "D": Outcome.DUPLICATE, "L": Outcome.LATE, "I": Outcome.IGNORED}
_NO_DECISION = Receipt(Outcome.IGNORED, "", 0, 0.0)

# A decision's arm number, 1 if it was drawn uniformly, its reason and its propensity.
_Pull = tuple[int, int, Reason, float | None]


@lru_cache(maxsize=4096)
def _pull(token: str, odds: str) -> _Pull:
    share_text, active = odds.split(",")
    by_chance = float(share_text) / int(active)
    by_either = by_chance + (1 - float(share_text))
    kinds: dict[str, tuple[int, Reason, float | None]] = {
        "p": (0, Reason.POLICY, by_either),
        "b": (1, Reason.UNIFORM, by_either),  # both drawn and the policy's choice
        "u": (1, Reason.UNIFORM, by_chance),
        "P": (0, Reason.POLICY, None),  # the policy's choice was itself random
        "U": (1, Reason.UNIFORM, None),
    }
    return int(token[1:]), *kinds[token[0]]


def read_decisions(handle: Handle, answer: str) -> list[Decision | None]:
    """Reads "<time>,<nonce>,<rounds before> <odds>" and then a token an item."""
    header, odds, *tokens = answer.split(" ")
    time_ms, nonce, round_ = map(int, header.split(","))
    arms = handle.experiment.arms
    decisions: list[Decision | None] = []
    unsigned: list[IdFields] = []
    for token in tokens:
        if (letter := token[0]) in "pbuPU":
            arm, uniform, reason, propensity = _pull(token, odds)
            round_ += 1
            unsigned.append((time_ms, nonce, round_, arm, uniform))
            decisions.append(Decision(arms[arm - 1], "", round_, reason, propensity))
        elif letter == "s":
            its_time, its_nonce, its_round, arm, uniform = map(int, token[1:].split(","))
            unsigned.append((its_time, its_nonce, its_round, arm, uniform))
            decisions.append(Decision(arms[arm - 1], "", its_round, Reason.STICKY, None))
        elif letter == REFUSED:
            decisions.append(None)
        else:
            unsigned.append((time_ms, nonce, 0, arm := int(token[1:]), 0))
            decisions.append(Decision(arms[arm - 1], "", 0, _UNCOUNTED[letter], None))
    for decision, id_ in zip(filter(None, decisions), handle.signer.issue(unsigned), strict=True):
        decision.id = id_
    return decisions


def read_receipts(handle: Handle, answer: str) -> list[Receipt | DecisionNotFound | None]:
    """Reads "r" and then, for each item, "<outcome><arm>,<observations>,<mean>" or one letter."""
    arms = handle.experiment.arms
    receipts: list[Receipt | DecisionNotFound | None] = []
    for token in answer.split(" ")[1:]:
        if len(token) > 1:
            arm, observations, mean = token[1:].split(",")
            name = arms[int(arm) - 1].name
            receipts.append(Receipt(_OUTCOMES[token[0]], name, int(observations), float(mean)))
        elif token == "n":
            receipts.append(
                DecisionNotFound(
                    "decision_id names a decision that Redis lost in a failover or restore; "
                    "drop its reward"
                )
            )
        else:
            receipts.append(None if token == REFUSED else _NO_DECISION)
    return receipts
