"""The banditd client."""
