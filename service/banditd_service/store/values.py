from banditd_service.store.model import Values as Values  # SHIM
