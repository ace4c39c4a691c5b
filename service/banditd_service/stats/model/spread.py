from banditd_service.stats.model import noise_of as noise_of  # SHIM
