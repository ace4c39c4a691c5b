"""The `banditd` command."""
