"""What comes out of lua/serve.lua. None stands for an item that was refused before it went in."""

from banditd_service.domain.errors import DecisionNotFound
from banditd_service.domain.traffic import Decision, Outcome, Reason, Receipt
from banditd_service.store.handle import Handle
from banditd_service.store.serve_jobs import REFUSED

REUSED = "reused"  # the whole answer to a job whose request id had other arguments

_UNCOUNTED = {"f": Reason.FORCED, "h": Reason.PAUSED, "c": Reason.CONCLUDED}
_OUTCOMES = {"R": Outcome.RECORDED, "D": Outcome.DUPLICATE, "L": Outcome.LATE, "I": Outcome.IGNORED}
_NO_DECISION = Receipt(Outcome.IGNORED, "", 0, 0.0)

Draws = dict[str, tuple[Reason, int, float | None]]


def draws(odds: str) -> Draws:
    """For the letter of each kind of pull: its reason, 1 if uniform, and its propensity."""
    share_text, active = odds.split(",")
    share = float(share_text)
    by_chance = share / int(active)
    by_either = by_chance + (1 - share)
    return {
        "p": (Reason.POLICY, 0, by_either),
        "b": (Reason.UNIFORM, 1, by_either),  # both drawn and the policy's choice
        "u": (Reason.UNIFORM, 1, by_chance),
        "P": (Reason.POLICY, 0, None),  # the policy's choice was itself random
        "U": (Reason.UNIFORM, 1, None),
    }


def read_decisions(handle: Handle, answer: str) -> list[Decision | None]:
    """Reads "<time>,<nonce>,<rounds before> <odds>" and then a token an item."""
    header, odds, *tokens = answer.split(" ")
    time_ms, nonce, round_ = map(int, header.split(","))
    arms, issue, pulls = handle.experiment.arms, handle.signer.issue, draws(odds)
    decisions: list[Decision | None] = []
    for token in tokens:
        letter = token[0]
        if letter in pulls:
            reason, uniform, propensity = pulls[letter]
            round_ += 1
            arm = int(token[1:])
            decision_id = issue(time_ms, nonce, round_, arm, uniform)
            decisions.append(Decision(arms[arm - 1], decision_id, round_, reason, propensity))
        elif letter == "s":
            fields = [int(field) for field in token[1:].split(",")]
            _, _, its_round, arm, _ = fields
            decisions.append(
                Decision(arms[arm - 1], issue(*fields), its_round, Reason.STICKY, None)
            )
        elif letter == REFUSED:
            decisions.append(None)
        else:
            arm = int(token[1:])
            decision_id = issue(time_ms, nonce, 0, arm, 0)
            decisions.append(Decision(arms[arm - 1], decision_id, 0, _UNCOUNTED[letter], None))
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
