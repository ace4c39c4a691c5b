from banditd_service.stats.audit import audit as audit  # SHIM
