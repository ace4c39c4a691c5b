# ruff: noqa: I001  # SHIM
from banditd_service.cli.options import POLICY_HELP, POLICY_NAMES, Name, client_type  # SHIM
from banditd_service.cli.options import decisions, duration, listed  # SHIM

__all__ = ["POLICY_HELP", "POLICY_NAMES", "Name", "client_type", "decisions", "duration", "listed"]
