import grpc
import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import refused, responses


def test_rewards_apply_before_selects_and_a_bad_item_fails_alone(api, name):
    other = f"{name}-other"
    api.create(name)
    api.create(other, "xy")
    _, second = api.select_many(name, 2)
    answer = api.call(
        "Batch",
        rewards=[
            {"experiment": name, "decision_id": second.decision_id, "reward": 2},
            {"experiment": name, "decision_id": second.decision_id, "reward": 1},
        ],
        selects=[{"experiment": each} for each in (name, "absent", other, "{", other)],
    )
    assert answer.rewards[0].error.code == grpc.StatusCode.INVALID_ARGUMENT.value[0]
    assert answer.rewards[1].response.outcome == pb.OUTCOME_RECORDED
    assert [result.response.arm or result.error.reason for result in answer.selects] == [
        *("b", "EXPERIMENT_NOT_FOUND", "x", "INVALID_FIELD", "y")
    ]


@pytest.mark.parametrize("arms", [2, 600], ids=["whole pieces", "pieces cut short"])
def test_a_resent_batch_gets_the_first_answer_and_counts_once(api, name, arms):
    api.create(name, [str(arm) for arm in range(arms)])
    earlier = api.select(name)
    selects = [{"experiment": name} for _ in range(400)]
    selects[3] |= {"unit": "new"}
    selects[100] |= {"request_id": "its own"}
    selects[200] |= {"unit": "x" * 2000}
    rewards = [
        {"experiment": name, "unit": "new", "reward": 1},
        {"experiment": name, "decision_id": earlier.decision_id, "reward": 1},
    ]
    first = api.call("Batch", rewards=rewards, selects=selects, request_id="batch")
    api.call("AddArm", name=name, arm={"name": "late"})

    assert api.call("Batch", rewards=rewards, selects=selects, request_id="batch") == first
    assert api.select(name, request_id="its own") == first.selects[100].response
    rounds = [result.response.round for result in first.selects if result.HasField("response")]
    assert rounds == list(range(2, 401))
    audit = api.audit(name)
    assert (audit.rounds, sum(arm.observations for arm in audit.arms)) == (400, 1)


def test_a_batch_id_with_other_items_fails_them_all(api, name):
    api.create(name)
    api.call("Batch", selects=[{"experiment": name}] * 2, request_id="batch")
    answer = api.call("Batch", selects=[{"experiment": name}] * 300, request_id="batch")
    assert [result.error.reason for result in answer.selects] == ["REQUEST_ID_REUSED"] * 300
    assert api.audit(name).rounds == 2


def test_a_batch_that_might_not_fit_is_refused_before_anything_is_written(api, name):
    api.create(name)
    decision = api.select(name)
    api.update(name, arms=[{"name": arm, "payload": "x" * 16_384} for arm in "ab"])
    rewards = [{"experiment": name, "decision_id": decision.decision_id, "reward": 1}]
    for count in (300, 10_000):
        with refused("INVALID_ARGUMENT", reason="BATCH_TOO_LARGE"):
            api.call("Batch", rewards=rewards, selects=[{"experiment": name}] * count)
    assert api.totals(name) == {"a": (1, 0, 0), "b": (0, 0, 0)}
    assert len(api.select_many(name, 250)) == 250


def test_a_stream_answers_each_message_in_order(api, name):
    api.create(name)
    sizes = [3, 0, 1, 300]
    messages = (pb.StreamRequest(batch={"selects": [{"experiment": name}] * n}) for n in sizes)
    answers = [responses(message.batch.selects) for message in api.stubs["Stream"](messages)]
    assert list(map(len, answers)) == sizes
    assert [decision.round for answer in answers for decision in answer] == list(range(1, 305))
