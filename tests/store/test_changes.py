"""The history of changes, on every kind of store."""

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import Api, refused


def history(api, name, **paging):
    """Each change's kind, and its fields as name → (before, after)."""
    changes = api.call("ListChanges", name=name, **paging).changes
    return [(each.kind, {f.name: (f.before, f.after) for f in each.fields}) for each in changes]


def test_every_change_is_recorded_once_with_its_before_and_after(api, name):
    arms = ["a", {"name": "b", "payload": "old", "prior": {"pulls": 5, "mean": 0.5}}]
    for _ in range(2):
        api.create(name, arms, reward_max=9)
    for _ in range(2):
        api.call("AddArm", name=name, arm={"name": "c"})
        api.call("RetireArm", name=name, arm="b")
        api.update(name, description="Why", uniform_share=0.2, auto_conclude={})
    api.update(name, arms=[{"name": "b"}], auto_conclude={"tolerance": 0.1}, policy=pb.POLICY_IMED)
    api.update(name, metrics=[{"name": "refund", "guardrail": True}], half_life={"seconds": 60})
    api.call("ConcludeExperiment", name=name, winner="c")
    api.call("PauseExperiment", name=name)
    with refused("FAILED_PRECONDITION"):
        api.call("RetireArm", name=name, arm="c")
    api.call("ResumeExperiment", name=name, reopen=True)

    rule = "confidence 0.95, tolerance {}, min_duration 0s, basis randomized"
    assert history(api, name) == [
        (pb.CHANGE_KIND_CREATED, {
            "policy": ("", "ucb1"),
            "reward_max": ("", "9"),
            "arms[a]": ("", "active"),
            "arms[b]": ("", "active"),
            "arms[b].payload": ("", "old"),
            "arms[b].prior": ("", "pulls 5, mean 0.5"),
        }),
        (pb.CHANGE_KIND_ARM_ADDED, {"arms[c]": ("", "active")}),
        (pb.CHANGE_KIND_ARM_RETIRED, {"arms[b]": ("active", "retired")}),
        (pb.CHANGE_KIND_UPDATED, {
            "description": ("", "Why"),
            "uniform_share": ("0", "0.2"),
            "auto_conclude": ("", rule.format(0)),
        }),
        (pb.CHANGE_KIND_UPDATED, {
            "policy": ("ucb1", "imed"),
            "alpha": ("2", ""),
            "auto_conclude.tolerance": ("0", "0.1"),
            "arms[b].payload": ("old", ""),
        }),
        (pb.CHANGE_KIND_UPDATED, {
            "half_life": ("", "1m"),
            "metrics[refund]": ("", "active"),
            "metrics[refund].guardrail": ("", "on"),
        }),
        (pb.CHANGE_KIND_CONCLUDED, {"state": ("running", "concluded"), "winner": ("", "c")}),
        (pb.CHANGE_KIND_PAUSED, {"state": ("concluded", "paused")}),
        (pb.CHANGE_KIND_RESUMED, {
            "state": ("paused", "running"),
            "winner": ("c", ""),
            "auto_conclude": (rule.format(0.1), ""),
        }),
    ]  # fmt: skip
    logged = [event.time for event in api.export(name) if event.HasField("change")]
    assert [each.time for each in api.call("ListChanges", name=name).changes] == logged


def test_long_values_are_cut_to_where_they_differ_and_many_fields_are_counted(api, name):
    api.create(
        name, [{"name": str(n), "payload": "é" * 4000 + "x" + "." * 4000} for n in range(50)]
    )
    api.update(name, arms=[{"name": "0", "payload": "é" * 4000 + "y"}])
    (_, created), (_, updated) = history(api, name)
    assert (len(created), created["(more)"]) == (31, ("", "71"))
    assert created["arms[0].payload"] == ("", "é" * 100 + "…")
    assert updated == {"arms[0].payload": (f"…{'é' * 20}x{'.' * 159}…", f"…{'é' * 20}y")}


def test_the_actor_is_the_role_and_the_name_claimed_and_each_change_is_one_line_of_log(store, name):
    with Api(store.address) as api:
        api.create(name)
        api.metadata = [("banditd-actor", "Zo%C3%AB (ci)")]
        api.update(name, description="two\nlines \x1b[31m")
        for wrong in ("a%0Ab", "x" * 129):
            api.metadata = [("banditd-actor", wrong)]
            with refused("INVALID_ARGUMENT", "banditd-actor"):
                api.call("PauseExperiment", name=name)
        changes = api.call("ListChanges", name=name).changes
        api.metadata = [("banditd-actor", "bob")]
        api.call("DeleteExperiment", name=name)
        assert len(history(api, api.create(name).name)) == 1
    assert [each.actor for each in changes] == ["admin", "admin Zoë (ci)"]
    lines = [line.partition(f"{name}: ")[2] for line in store.log.splitlines() if name in line]
    assert lines[1:3] == [
        r"updated by 'admin Zoë (ci)'; description: unset -> 'two\nlines \x1b[31m'",
        "deleted by 'admin bob'",
    ]


def test_bad_paging_is_refused(api, name):
    with refused("NOT_FOUND"):
        history(api, name)
    api.create(name)
    for paging in ({"page_size": -1}, {"page_token": "x"}, {"page_token": "9" * 5000}):
        with refused("INVALID_ARGUMENT", *paging):
            history(api, name, **paging)
    assert history(api, name, page_token="7") == []
