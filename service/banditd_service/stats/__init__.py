"""Policies, intervals, bounds, the audit and simulation, in numpy. No I/O."""
