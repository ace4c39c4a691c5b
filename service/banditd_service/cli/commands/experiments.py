"""The commands that define experiments, read them, steer them and verify them."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from banditd import Arm, AuditWarning, BanditError, Client, Experiment, Policy, State, WarningKind
from banditd_service.cli import options
from banditd_service.cli.files.experiment import read_experiment_file
from banditd_service.cli.options import Name, option
from banditd_service.cli.output import (
    AsJson,
    note,
    plain,
    print_json,
    print_result,
    print_table,
    printable,
    say,
)
from banditd_service.cli.output.audits import describe_warning, print_audit
from banditd_service.cli.output.experiments import (
    EDIT_WARNING,
    describe_weights,
    print_experiment,
    state_of,
)
from banditd_service.domain.changes import describe
from banditd_service.domain.errors import InvalidField
from banditd_service.stats.wording import count

ArmName = Annotated[str, typer.Argument(help="The arm.")]
Payloads = Annotated[
    list[str] | None, option("ARM=TEXT", "An arm's payload, of up to 16 KiB. Repeatable.")
]
Weights = Annotated[
    list[str] | None,
    option("ARM=N", "An arm's relative chance in a uniform draw; 1 until it is set. Repeatable."),
]


@options.with_flags(options.AT_CREATION, show_defaults=True)
def create(
    client: Client,
    name: Annotated[str | None, typer.Argument(help="Up to 128 letters, digits and . _ -")] = None,
    arms: Annotated[list[str] | None, typer.Argument(help="From 2 to 10,000 arms.")] = None,
    file: Annotated[
        Path | None, option("FILE", "Take the whole definition from this TOML file.")
    ] = None,
    payload: Payloads = None,
    weight: Weights = None,
    prior: Annotated[
        list[str] | None,
        option("ARM,pulls=N,mean=N", "What is believed of an arm beforehand. Repeatable."),
    ] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Create an experiment. Repeating the same definition is harmless.

    A DURATION has one unit, as in 30s, 90m, 2h or 7d. A SHARE is written as 0.05 or 5%.
    """
    payloads = options.pairs("--payload", payload or (), arms or ())
    priors = options.pairs("--prior", prior or (), arms or (), ",", "pulls=N,mean=N")
    beliefs = {arm: options.read_prior(text) for arm, text in priors.items()}
    weights = options.numbers("--weight", weight or (), arms or ())
    settings: dict[str, Any] = {} if name is None else {"name": name}
    if arms:
        settings["arms"] = [
            Arm(arm, payloads.get(arm, ""), prior=beliefs.get(arm), weight=weights.get(arm, 1))
            for arm in arms
        ]
    settings |= options.read_flags(options.AT_CREATION, flags)
    if file and settings:
        raise InvalidField("--file is given beside a name, arms or settings; put them in the file")
    if not file and len(arms or ()) < 2:
        raise InvalidField("give two or more arms, as in `banditd create NAME ARM ARM`, or --file")
    experiment = client.create(**(read_experiment_file(file) if file else settings))
    (print_json if as_json else print_experiment)(experiment)


def apply(
    client: Client,
    paths: Annotated[list[Path], typer.Argument(help="TOML files, or folders of them.")],
    check: Annotated[
        bool, typer.Option("--check", help="Change nothing, and exit with 1 if anything differs.")
    ] = False,
    discard: Annotated[
        bool,
        typer.Option("--discard-comparisons", help="Edit a payload even if its arm has results."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Create each experiment in these files, or bring it into line with its file.

    Every file is checked first. Nothing is deleted, paused or reopened. A folder is read to any
    depth, up to 10,000 files, without hidden ones. --check needs only the viewer's token.
    """
    from banditd_service.cli.definitions import apply_files

    differed = apply_files(client, paths, is_check=check, may_discard=discard, as_json=as_json)
    if differed and check:
        raise typer.Exit(1)


def list_(client: Client, as_json: AsJson = False) -> None:
    """List the experiments."""
    experiments = client.list()
    if as_json:
        return print_json(experiments)
    if not experiments:
        return say("There are no experiments yet. Make one with `banditd create`.")
    rows = [
        (each.name, state_of(each), each.policy, f"{each.create_time:%Y-%m-%d %H:%M}")
        if each.state is not State.UNKNOWN
        else (each.name, state_of(each))
        for each in experiments
    ]
    print_table(("experiment", "state", "policy", "created (UTC)"), rows, text_columns=4)
    for each in experiments:
        if each.state is State.UNKNOWN:
            try:
                client.get(each.name)
            except BanditError as why_not:
                say(f"Warning: {why_not}", "yellow")
    return None


def show(
    client: Client,
    name: Name,
    as_toml: Annotated[bool, typer.Option("--toml", help="Print a file for `apply`.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show an experiment's settings and arms."""
    if as_toml and as_json:
        raise InvalidField("--toml is given beside --json; drop one")
    experiment = client.get(name)
    if as_toml:
        from banditd_service.cli.definitions import as_toml_file

        sys.stdout.buffer.write(as_toml_file(experiment).encode())
    else:
        (print_json if as_json else print_experiment)(experiment)


def history(client: Client, name: Name, as_json: AsJson = False) -> None:
    """List who changed an experiment, when and how."""
    changes = client.changes(name)
    if as_json:
        return print_json(changes)
    if not changes:
        say(f"{name} has had no change since banditd began to record them.")
    for change in changes:
        kind = change.kind.replace("_", " ")
        say(f"{change.time:%Y-%m-%d %H:%M:%S} UTC  {kind} by {change.actor}", "bold")
        for field in change.fields:
            say(f"  {describe(field)}")
    return None


def audit(
    client: Client,
    name: Name,
    confidence: Annotated[
        float | None, typer.Option(help="How sure the intervals are. Default: 0.95.")
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(help="By how much a winner may trail the best. Default: 0.")
    ] = None,
    true_mean: Annotated[
        list[str] | None,
        option("ARM=MEAN", "If the means are known, for the true regret. Give one for each arm."),
    ] = None,
    timeline: Annotated[bool, typer.Option("--timeline", help="Add regret over time.")] = False,
    include_pending: Annotated[
        bool,
        typer.Option("--include-pending", help="An early look, with the last day's decisions."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Say which arm won, by how much, and what learning has cost.

    Without --confidence and --tolerance, it uses the rule by which the experiment concludes itself.
    """
    arms = [arm.name for arm in client.get(name).arms] if true_mean else []
    result = client.audit(
        name,
        confidence=confidence,
        tolerance=tolerance,
        true_means=options.numbers("--true-mean", true_mean or (), arms) or None,
        include_timeline=timeline,
        include_pending=include_pending,
    )
    if as_json:
        return print_json(result)
    experiment = client.get(name) if result.arms[0].metrics else None
    return print_audit(result, experiment, is_early_look=include_pending)


def conclude(client: Client, name: Name, winner: ArmName, as_json: AsJson = False) -> None:
    """Give everyone the winner. It warns of whatever would hold that winner back."""
    experiment = client.conclude(name, winner)
    print_result(experiment, as_json, f"{name} is concluded: everyone gets {winner}.")
    with suppress(BanditError):  # it is concluded, whether or not it can be audited
        warnings = [each for each in client.audit(name).warnings if _bears_on(each, experiment)]
        for warning in warnings:
            note(describe_warning(warning), "yellow")
        if warnings:
            note(f"To undo the conclusion, run `banditd resume {name} --reopen`.", "yellow")


def _bears_on(warning: AuditWarning, concluded: Experiment) -> bool:
    """A guardrail's warning is about one arm, or else about any but the control."""
    if warning.kind is not WarningKind.GUARDRAIL:
        return warning.holds_winner_back
    if warning.arm:
        return warning.arm == concluded.winner
    return concluded.winner != concluded.control


@options.with_flags(options.CHANGEABLE, show_defaults=False)
def update(
    client: Client,
    name: Name,
    payload: Payloads = None,
    weight: Weights = None,
    etag: Annotated[
        str | None, option("ETAG", "Fail if the experiment has changed since `show` gave this.")
    ] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Change the settings that are given, while the experiment runs."""
    current = client.get(name)
    arms = [arm.name for arm in current.arms]
    payloads = options.pairs("--payload", payload, arms) if payload else None
    weights = options.numbers("--weight", weight, arms) if weight else None
    settings = options.read_flags(options.CHANGEABLE, flags, current)
    experiment = client.update(name, payloads=payloads, weights=weights, etag=etag, **settings)
    (print_json if as_json else print_experiment)(experiment)
    if current.traffic_share < experiment.traffic_share == 1 and not as_json:
        say("The traffic share is now 100%.")  # the facts leave that share out
    if payloads and any(payloads.get(arm.name, arm.payload) != arm.payload for arm in current.arms):
        note(EDIT_WARNING, "yellow")


def add_arm(
    client: Client,
    name: Name,
    arm: ArmName,
    payload: Annotated[str, typer.Option(help="Returned with the arm.")] = "",
    prior: Annotated[
        str | None, option("pulls=N,mean=N", "What is believed of it beforehand.")
    ] = None,
    weight: Annotated[
        float | None,
        typer.Option(help="Its relative chance in a uniform draw. Default: 1, or what it had."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Add an arm, or bring a retired one back."""
    belief = None if prior is None else options.read_prior(prior)
    if weight == 1 and any(each.name == arm and each.retired for each in client.get(name).arms):
        client.update(name, weights={arm: 1})  # to AddArm, 1 means the weight that it had
    added = Arm(arm, payload, prior=belief, weight=1 if weight is None else weight)
    experiment = client.add_arm(name, added)
    its_weight = describe_weights(experiment).get(arm)
    with_weight = f", with {its_weight}" if its_weight else ""
    print_result(experiment, as_json, f"{arm} is active in {name}{with_weight}.")


def retire_arm(client: Client, name: Name, arm: ArmName, as_json: AsJson = False) -> None:
    """Stop serving an arm. Its history stays."""
    print_result(client.retire_arm(name, arm), as_json, f"{arm} is retired from {name}.")


def pause(client: Client, name: Name, as_json: AsJson = False) -> None:
    """Give everyone the control: the kill switch."""
    experiment = client.pause(name)
    print_result(experiment, as_json, f"{name} is paused: everyone gets {experiment.control}.")


def resume(
    client: Client,
    name: Name,
    reopen: Annotated[bool, typer.Option("--reopen", help="Undo a conclusion.")] = False,
    as_json: AsJson = False,
) -> None:
    """Undo a pause."""
    experiment = client.resume(name, reopen=reopen)
    print_result(experiment, as_json, f"{name} is {state_of(experiment)}.")


def delete(
    client: Client,
    name: Name,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask, even on a terminal.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove an experiment and all that it has learnt."""
    if sys.stdin.isatty() and not yes:
        typer.confirm(f"Delete {printable(name)} for good?", abort=True, err=True)
    client.delete(name)
    print_result({"deleted": name}, as_json, f"{name} is deleted.")


def verify(client: Client, name: Name, as_json: AsJson = False) -> None:
    """Replay the retained log, and check every decision and the totals.

    It names the first round that differs, if any does, and then exits with 1.
    """
    from banditd_service.cli.replay import replay_live
    from banditd_service.stats.verification import Mismatch

    try:
        experiment, result = replay_live(client, name)
    except Mismatch as mismatch:
        if as_json:
            print_json({"ok": False, "round": mismatch.round, "problem": mismatch.problem})
        else:
            say(f"{name} differs at {mismatch}.", "bold red")
        raise typer.Exit(1) from None
    if as_json:
        return print_json({"ok": True, **plain(result)})
    if not result.decisions:
        return say(f"{name} is sound: its log holds no decisions, and adds up to the totals.")
    decisions = count(result.recomputed, "decision")
    checked = f"{decisions} that can be recomputed gave the policy's choice or a near tie"
    if experiment.policy is Policy.TOP_TWO:
        checked = f"{decisions} of the policy gave the leader or the challenger"
    cancels = f", {count(result.cancelled, 'cancel')}" if result.cancelled else ""
    return say(
        f"{name} is sound: rounds {result.first_round:,} to {result.last_round:,}{cancels} and "
        f"{count(result.rewards, 'reward')} add up to the totals, and the {checked}."
    )
