import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import refused


def test_an_experiment_comes_back_with_its_defaults(api, name):
    created = api.create(name, ["blau ü", {"name": "绿", "payload": '{"a":\n"\0"}'}])
    assert created == api.get(name)
    assert (created.control, created.policy, created.alpha) == ("blau ü", pb.POLICY_UCB1, 2)
    assert (created.reward_min, created.reward_max, created.default_reward) == (0, 1, 0)
    days = [
        d.seconds / 86_400 for d in (created.reward_window, created.unit_ttl, created.log_retention)
    ]
    assert (days, created.state) == ([90, 90, 0], pb.STATE_RUNNING)
    assert not created.HasField("log_retention")
    assert created.arms[1].payload == '{"a":\n"\0"}'
    assert api.create(f"{name}-sigma", sigma=2, default_reward=0).alpha == 6


def test_creating_again_succeeds_and_undoes_no_later_change(api, name):
    api.create(name)
    api.select(name)
    changed = api.call("AddArm", name=name, arm={"name": "c"}).experiment
    assert api.create(name, alpha=2, control="a") == changed
    assert api.audit(name).rounds == 1


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"arms": "ax"}, "arms[1].name was 'b', not 'x'"),
        ({"arms": "abc"}, "number of arms was 2, not 3"),
        ({"reward_window": {"seconds": 60}}, "reward_window was '90d', not '1m'"),
    ],
)
def test_another_definition_under_the_name_is_refused_with_the_difference(api, name, other, words):
    created = api.create(name)
    with refused("ALREADY_EXISTS", words, reason="EXPERIMENT_EXISTS"):
        api.create(name, **other)
    assert api.get(name) == created


def test_listing_pages_through_every_experiment_once(api, name):
    names = [f"{name}.{index}" for index in range(7)]
    for each in names:
        api.create(each)
    api.call("DeleteExperiment", name=names.pop(3))
    listed, token = [], name
    while token.startswith(name):
        page = api.call("ListExperiments", page_size=2, page_token=token)
        assert len(page.experiments) <= 2
        assert not any(experiment.arms for experiment in page.experiments)
        listed += [each.name for each in page.experiments if each.name.startswith(f"{name}.")]
        token = page.next_page_token
    assert listed == names


def test_a_deleted_experiment_is_not_found_by_any_call(api, name):
    api.create(name)
    decision = api.select(name)
    api.call("DeleteExperiment", name=name)
    calls = [api.get, api.select, api.audit, api.export, lambda n: api.report(n, decision, 1)]
    for call in (*calls, lambda n: api.call("DeleteExperiment", name=n)):
        with refused("NOT_FOUND", reason="EXPERIMENT_NOT_FOUND"):
            call(name)


def test_an_update_changes_only_what_its_mask_names(api, name):
    created = api.create(name, uniform_share=0.5)
    request = {"name": name, "control": "b", "arms": [{"name": "a", "payload": "new"}]}
    updated = api.call("UpdateExperiment", experiment=request, update_mask={"paths": ["arms"]})
    assert (updated.experiment.control, updated.experiment.uniform_share) == ("a", 0.5)
    assert api.select(name, force_arm="a").payload == "new"
    with refused("ABORTED", "etag", reason="CONCURRENT_CHANGE"):
        api.update(name, etag=created.etag, control="b")
    assert api.update(name, etag=updated.experiment.etag, control="b").control == "b"


def test_a_refused_change_alters_nothing(api, name):
    api.create(name, [*"abc", {"name": "old", "retired": True}], uniform_share=1, auto_conclude={})
    before = api.call("ConcludeExperiment", name=name, winner="b").experiment
    for code, words, method, fields in [
        ("FAILED_PRECONDITION", "control", "RetireArm", {"arm": "a"}),
        ("FAILED_PRECONDITION", "winner", "RetireArm", {"arm": "b"}),
        ("NOT_FOUND", "'z'", "RetireArm", {"arm": "z"}),
        ("ALREADY_EXISTS", "payload", "AddArm", {"arm": {"name": "c", "payload": "x"}}),
        ("INVALID_ARGUMENT", "arm.name", "AddArm", {"arm": {"name": "\n"}}),
        ("FAILED_PRECONDITION", "reopen", "ResumeExperiment", {}),
        ("FAILED_PRECONDITION", "retired", "ConcludeExperiment", {"winner": "old"}),
        ("INVALID_ARGUMENT", "winner", "ConcludeExperiment", {}),
    ]:
        with refused(code, words):
            api.call(method, name=name, **fields)
    for fields in ({"control": "old"}, {"uniform_share": 0}, {"sigma": 1}, {}):
        with refused("INVALID_ARGUMENT", next(iter(fields), "update_mask")):
            api.update(name, **fields)
    assert api.get(name) == before


def test_a_retired_arm_comes_back_with_its_history_and_payload(api, name):
    api.create(name, ["a", {"name": "b", "payload": "kept"}])
    api.report_many(name, [(decision, 1) for decision in api.select_many(name, 4)])
    api.call("RetireArm", name=name, arm="b")
    with refused("FAILED_PRECONDITION", "retired"):
        api.select(name, force_arm="b")
    back = api.call("AddArm", name=name, arm={"name": "b"}).experiment
    assert list(back.arms) == [
        pb.Arm(name="a", weight=1),
        pb.Arm(name="b", payload="kept", weight=1),
    ]
    assert api.totals(name)["b"] == (2, 2, 2)
    assert api.call("AddArm", name=name, arm={"name": "b"}).experiment.etag == back.etag


def test_a_pause_works_after_a_conclusion_and_only_reopening_undoes_that(api, name):
    api.create(name, uniform_share=0.1, auto_conclude={})
    api.call("ConcludeExperiment", name=name, winner="b")
    api.call("PauseExperiment", name=name)
    assert api.select(name).arm == "a"
    assert api.call("ResumeExperiment", name=name).experiment.state == pb.STATE_CONCLUDED
    reopened = api.call("ResumeExperiment", name=name, reopen=True).experiment
    assert (reopened.state, reopened.winner) == (pb.STATE_RUNNING, "")
    assert not reopened.HasField("auto_conclude")
