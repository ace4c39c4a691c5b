"""The HTTP port, with its dashboard, metrics and health."""
