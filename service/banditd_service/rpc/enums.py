"""The domain's enums on the wire. A member maps to the proto value of the same name."""

from banditd.v1 import banditd_pb2 as pb
from banditd_service.domain.events import ChangeKind
from banditd_service.domain.experiment import Policy, State
from banditd_service.domain.traffic import Outcome, Reason

POLICIES = {policy: pb.Policy.Value(f"POLICY_{policy.name}") for policy in Policy}
STATES = {state: pb.State.Value(f"STATE_{state.name}") for state in State}
REASONS = {reason: pb.Reason.Value(f"REASON_{reason.name}") for reason in Reason}
OUTCOMES = {outcome: pb.Outcome.Value(f"OUTCOME_{outcome.name}") for outcome in Outcome}
CHANGE_KINDS = {kind: pb.ChangeKind.Value(f"CHANGE_KIND_{kind.name}") for kind in ChangeKind}
