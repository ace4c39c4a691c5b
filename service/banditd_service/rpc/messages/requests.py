from banditd_service.rpc.messages import read_audit_options as read_audit_options  # SHIM
from banditd_service.rpc.messages import read_experiment as read_experiment  # SHIM
