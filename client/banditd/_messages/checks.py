from banditd._arguments import name as name  # SHIM
from banditd._arguments import text as text  # SHIM
