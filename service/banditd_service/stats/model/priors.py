from banditd_service.stats.model import priors_of as priors_of  # SHIM
