from banditd_service.store.model import read_memory as read_memory  # SHIM
