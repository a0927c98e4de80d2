"""Sizes and durations as text."""


def human_size(n: float, factor: int = 1000, frac: float = 0.8, prec: int = 1) -> str:
    """Such as "1.5M". A unit applies from the share `frac` of it on."""
    for power, unit in reversed(list(enumerate("KMGT", 1))):
        if n > frac * factor**power:
            return f"{n / factor**power:.{prec}f}{unit}"
    return str(n)


def human_bytes_size(n: float, factor: int = 1024, frac: float = 0.8, prec: int = 1) -> str:
    return f"{human_size(n, factor, frac, prec)}B"


def hms(s: float) -> str:
    """Seconds as "1:02:03"."""
    return f"{int(s // 3600)}:{int(s // 60 % 60):02d}:{int(s % 60):02d}"


def hms_fraction(s: float, decimals: int = 4) -> str:
    whole, point, fraction = f"{s:.{decimals}f}".partition(".")
    return hms(int(whole)) + point + fraction
