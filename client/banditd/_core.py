from banditd._arguments import parse_targets as parse_targets  # SHIM
from banditd._transport import proxy_options as proxy_options  # SHIM
