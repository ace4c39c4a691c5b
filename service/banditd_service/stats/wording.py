"""Numbers as they stand in sentences."""


def amount(value: float) -> str:
    """Three significant digits, or a whole number from 100 up."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value + 0.0:.3g}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(share: float) -> str:
    """Never rounds a share below 1 up to 100%."""
    return f"{min(share * 100, 99.9999999999):.12g}%"
