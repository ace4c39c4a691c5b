import json

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.server import banditd, verified
from tests.support.waiting import wait_for


def rewrite(client, key, alter):
    """Writes the log anew, with each entry's text passed through `alter`."""
    entries = client.xrange(key)
    pipeline = client.pipeline().delete(key)
    for position, fields in entries:
        if text := alter(fields["e"]):
            pipeline.xadd(key, {"e": text}, position)
    pipeline.execute()


@pytest.mark.parametrize(
    ("alter", "round_", "words"),
    [
        (lambda text: text.replace(" p1 p2 p3", " p1 p3 p2"), 2, "the policy chooses 'b'"),
        (lambda text: text.replace(" 2,2,1", " 2,2,0"), 4, "the policy chooses 'a'"),
        (lambda text: text.replace(" 3,3,0", " 2,2,0"), 2, "rewarded twice"),
        (lambda text: "" if text.endswith("0,3 p2") else text, 4, "missing"),
        (lambda text: "" if text.startswith("d") and text.count(" ") == 7 else text, 5, "4 rounds"),
    ],
    ids=[
        "a decision swapped",
        "a reward changed",
        "a reward repeated",
        "a decision removed",
        "the end cut off",
    ],
)
def test_an_altered_log_fails_at_the_first_round_that_differs(
    run, server, shared_redis, name, alter, round_, words
):
    api = server.api
    api.create(name, "abc")
    api.report_many(name, [(d, d.arm == "b") for d in api.select_many(name, 3)])
    api.select(name)
    api.select_many(name, 5)
    assert "rounds 1 to 9 and 3 rewards add up" in run("verify", name)

    rewrite(shared_redis.client, f"banditd:{{{name}}}:log", alter)
    done = banditd("verify", name, "--json", "--server", server.address, check=False)
    result = json.loads(done.stdout)
    assert (done.returncode, result["ok"], result["round"]) == (1, False, round_)
    assert words in result["problem"]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("p1/01", "p2/01", "the policy chooses 'a'"),
        ("p1/01", "p1/02", "another time or context"),
        ('\\":60000', '\\":1000', "another model"),
        ("@", "@1", "when it was decided"),
    ],
    ids=["an arm", "a context", "a half-life", "a decision's time"],
)
def test_an_altered_log_of_a_learning_model_fails(server, shared_redis, name, old, new, words):
    api = server.api
    api.create(name, segment_by=["device"], uniform_share=1e-9, policy="POLICY_BAYES_UCB")
    made = [api.select(name, context={"device": device}) for device in ("phone", "desktop")]
    api.update(name, half_life={"seconds": 60})
    api.report_many(name, [(each, 1) for each in made])

    rewrite(shared_redis.client, f"banditd:{{{name}}}:log", lambda text: text.replace(old, new))
    done = banditd("verify", name, "--json", "--server", server.address, check=False)
    assert words in json.loads(done.stdout)["problem"]


def reweigh(api, name, **weights):
    experiment = {"name": name, "arms": [{"name": n, "weight": w} for n, w in weights.items()]}
    api.call("UpdateExperiment", experiment=experiment, update_mask={"paths": ["arms.weight"]})


def play(api, name):
    for excluded in [], ["a"], ["b"]:
        made = api.select_many(name, 30, exclude_arms=excluded, context={"device": str(excluded)})
        api.report_many(name, [(each, each.round % 3 == 0) for each in made[5:]])


WEIGHTED = [{"name": "a", "weight": 1e6}, {"name": "b", "weight": 3}, {"name": "c"}]


@pytest.mark.parametrize(
    "settings",
    [
        *({"policy": each, "uniform_share": 0.5} for each in pb.Policy.values()[1:]),
        {"uniform_share": 1},
        {"uniform_share": 0.3, "segment_by": ["device"], "half_life": {"seconds": 60}},
    ],
    ids=str,
)
def test_a_log_with_changing_weights_passes(server, name, settings):
    api = server.api
    api.create(name, WEIGHTED, **settings)
    changes = [
        lambda: None,
        lambda: reweigh(api, name, a=0.5),
        lambda: api.call("AddArm", name=name, arm={"name": "d", "weight": 7}),
        lambda: api.call("RetireArm", name=name, arm="c"),
        lambda: api.update(name, policy=pb.POLICY_IMED),
        lambda: api.call("AddArm", name=name, arm={"name": "c", "weight": 0.1}),
        lambda: reweigh(api, name, a=1, b=1, c=1, d=1),
    ]
    for done, change in enumerate(changes, 1):
        change()
        play(api, name)
        assert verified(server, name)["decisions"] == 90 * done


def test_a_trimmed_log_starts_from_the_weights_of_its_checkpoint(server, name):
    api, brief = server.api, {"seconds": 1}
    api.create(name, WEIGHTED, uniform_share=0.5, reward_window=brief, log_retention=brief)
    reweigh(api, name, a=2)
    api.select_many(name, 90)
    wait_for(lambda: api.checkpoint(name).rounds == 90)
    api.update(name, log_retention={"seconds": 3600})
    api.select_many(name, 50)
    reweigh(api, name, a=5)
    api.select_many(name, 50)
    assert verified(server, name)["decisions"] == 100


@pytest.mark.parametrize("share", [1, 0.5, 1e-2])
@pytest.mark.parametrize("stale", ["~0.75", ""], ids=["the earlier weights", "no weights"])
def test_a_propensity_by_other_weights_fails(server, shared_redis, name, share, stale):
    api = server.api
    api.create(name, [{"name": "a", "weight": 3}, {"name": "b"}], uniform_share=share)
    api.select_many(name, 20)
    reweigh(api, name, a=9)
    first = next(each.round for each in api.select_many(name, 200) if each.arm == "a")

    rewrite(
        shared_redis.client, f"banditd:{{{name}}}:log", lambda text: text.replace("~0.9", stale)
    )
    done = banditd("verify", name, "--json", "--server", server.address, check=False)
    result = json.loads(done.stdout)
    assert (result["round"], "propensity" in result["problem"]) == (first, True)


def test_a_change_of_weights_is_no_change_of_policy_for_the_bounds(server, name):
    server.api.create(name)
    server.api.select_many(name, 10)
    reweigh(server.api, name, a=2)
    assert server.api.audit(name).bounds.HasField("problem_independent")


def test_a_log_of_events_passes_after_links_a_retirement_and_a_forget(server, name):
    api, ann, bob = server.api, f"ann-{name}", f"bob-{name}"
    events = order, view = f"order-{name}", f"view-{name}"
    metrics = [{"name": "views", "event": view, "max": 5000}, {"name": "plain"}]
    api.create(name, "abc", reward_event=order, metrics=metrics)
    _, own, _ = (api.select(name, unit=each) for each in ("first", ann, bob))
    api.report(name, own, 1, metric="plain")
    api.call("Batch", tracks=[{"unit": ann, "event": each} for each in events] * 1001)
    api.track(bob, order, 83.2, event_id="x")
    api.link(bob, ann, name)
    api.call("RetireArm", name=name, arm=own.arm)
    api.select(name, unit=bob)
    outcomes = [api.track(ann, order, event_id=each)[name, ""].outcome for each in "xy"]
    assert outcomes == [pb.OUTCOME_DUPLICATE, pb.OUTCOME_RECORDED]
    api.forget(bob)
    api.select(name, unit=ann)
    api.track(ann, order, event_id="x")
    assert verified(server, name)["rewards"] == 1 + 2000 + 3
