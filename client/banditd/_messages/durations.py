from banditd._arguments import DURATION_ADVICE, parse_duration  # SHIM

ADVICE, parse = DURATION_ADVICE, parse_duration  # SHIM
