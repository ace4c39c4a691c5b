"""A refusal names what the user typed: a flag, an argument or a file's key."""

import shlex

import pytest
from typer.testing import CliRunner

import banditd
from banditd_service.cli.main import app
from banditd_service.domain.errors import InvalidField
from tests.cli import simulating

LONG = "x" * 20_000


@pytest.fixture
def refusal(run, name):
    def of(line):
        command, *rest = shlex.split(line.replace("LONG", LONG))
        with pytest.raises(banditd.BanditError) as refused:
            run(command, name, *rest)
        return str(refused.value)

    return of


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--reward-window 100d", "--reward-window is 100d; use 1s to 90d"),
        ("--weight b=0", "--weight is 0.0; use a number"),
        ("--reward-event 'paid '", "--reward-event is 'paid '"),
        ("--reward-min 3", "--reward-max is 1.0; make it greater than --reward-min, 3.0"),
        ("--sigma 1 --reward-max 3", "--sigma is set beside --reward-min or --reward-max;"),
        ("--sigma 1 --clip", "--sigma is set, but --clip needs a range; give --reward-max"),
        ("--sigma 1", "--default-reward is missing; with --sigma, say"),
        ("--sigma 1", "or set --ignore-missing"),
        ("--confidence 95", "--confidence is 95.0"),
        ("--basis randomized", "--basis is randomized and --uniform-share is 0; set a uniform"),
        ("--auto-conclude --segment-by d", "--auto-conclude is set beside --segment-by, and"),
        ("--segment-by 'd e'", "--segment-by is 'd e'"),
        ("--policy best", "--policy is 'best'"),
        ("--payload b=LONG", "--payload has 20,000 bytes"),
        ("--prior b,pulls=5,mean=7", "--prior mean is 7.0"),
        ("--metrics m,min=1,max=2,aggregation=sum", "--metrics aggregation is sum"),
        ("--metrics time", "--metrics name is 'time'"),
        ("a", "ARMS has 'a' twice; give each arm its own name"),
        ("''", "ARMS is ''; give the arm a name"),
    ],
)
def test_create_names_its_flags(refusal, flags, words):
    assert words in refusal(f"create a b {flags}")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("create a b --metrics event_id --unit-ttl 2d", "(--unit-ttl was '90d', not '2d')"),
        ("update --half-life 1ms", "--half-life is 0.001s"),
        ("update --etag old --alpha 3", "--etag is 'old', but the experiment has changed"),
        ("select --force-arm c", "--force-arm is 'c', which is no arm"),
        ("select --exclude-arms a,b", "--exclude-arms has every active arm"),
        ("reward 5 --unit ann", "VALUE is 5.0"),
        ("reward 5 --unit ann", "from 0 to 1, the experiment's reward_min and reward_max"),
        ("reward 1 --decision-id x", "--decision-id is 'x'"),
        ("audit --true-mean a=1", "--true-mean lacks 'b'"),
        ("audit --true-mean a=7", "--true-mean 'a' is 7.0"),
        ("add-arm a --payload new", "ARM is 'a', which is active with another payload"),
        ("add-arm c --weight -1", "--weight is -1.0"),
        ("select --lookup-only", "--lookup-only is set"),
        ("retire-arm a", "ARM is 'a', the control; make another arm the control first"),
        ("conclude c", "WINNER is 'c'"),
        ("export --after x", "--after is 'x'"),
        # Users' own words stay as they are.
        ('update --control "set half_life or alpha"', "--control is 'set half_life or alpha',"),
        ('update --control "it\'s (alpha is 2)"', '--control is "it\'s (alpha is 2)",'),
        ("reward 5 --unit ann --metric event_id", "the value of metric event_id is 5.0"),
        ("reward 1 --unit ann --metric m", "use one of event_id, or"),
    ],
)
def test_the_other_commands_name_theirs(run, refusal, name, line, words):
    run("create", name, "a", "b", "--metrics", "event_id")
    assert words in refusal(line)


def test_a_concluded_experiment_names_the_flag_that_reopens_it(run, refusal, name):
    run("create", name, "a", "b")
    run("conclude", name, "a")
    assert "set --reopen to run it again" in refusal("resume")


@pytest.mark.parametrize("flags", ["--reward-max 5", "--segment-by=device", "--no-clip"])
def test_update_says_which_settings_are_fixed(run, name, flags):
    with pytest.raises(AssertionError, match=r"--[a-z-]+ is fixed at creation"):
        run("update", name, *flags.split())


@pytest.mark.parametrize(
    "line",
    [
        *("create --file", "simulate --means", "simulate --plot", "demo --test"),
        *("select --unit", "reward --unit", "reward --decision-id", "cancel --decision-id"),
        *("link --alias", "track --event-id", "export --units"),
    ],
)
def test_a_second_file_id_or_list_does_not_drop_the_first(line):
    command, flag = line.split()
    result = CliRunner().invoke(app, [command, flag, "1", flag, "2", "--help"])
    assert result.exit_code == 2
    assert f"{flag} is given twice" in result.stderr


def test_a_setting_may_be_overridden_and_any_flag_repeated_with_the_same_value():
    line = "--means .1,.2 --means=.1,.2 --horizon 20 --horizon=9 --json"
    assert simulating.document(line)["rounds"] == 9


@pytest.mark.parametrize(
    "line",
    [
        "create a b --payload a=1 --payload a=2",
        "create a b --prior a,pulls=1,mean=0 --prior a,pulls=2,mean=0",
        "create a b --prior a,pulls=1,mean=0,pulls=2",
        "update --weight a=1 --weight a=2",
        "update --metrics m,guardrail --metrics m,lower_is_better",
        "select --context os=ios --context os=android",
        "audit --true-mean a=0 --true-mean b=0 --true-mean a=1",
    ],
)
def test_nor_does_one_that_may_be_repeated(run, api, name, line):
    api.create(name)
    command, *rest = line.split()
    with pytest.raises(InvalidField, match=r"^--[a-z-]+ has '\w+' twice, with different"):
        run(command, name, *rest)


def test_a_simulation_names_its_flags():
    with pytest.raises(banditd.InvalidArgument, match=r"^--alpha is set, but only UCB1"):
        simulating.run("--means .1,.2 --policy imed --alpha 1")


def test_a_file_keeps_its_keys(run, name, tmp_path):
    (file := tmp_path / "a.toml").write_text(f'name="{name}"\narms=["a","b"]\nreward_max=-2')
    with pytest.raises(banditd.InvalidArgument, match=r"^reward_max is -2"):
        run("create", "--file", file)
