"""Plain typed values and their rules. No I/O."""
