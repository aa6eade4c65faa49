"""Numbers as people read them."""


def figure(number: float) -> str:
    """Three digits, or the whole number."""
    return (
        f"{number:,.0f}" if number >= 99.95 else f"{number:.1f}" if number >= 1 else f"{number:.2g}"
    )


def size(count: float) -> str:
    for unit, bits in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 1 << bits:
            return f"{figure(count / (1 << bits))} {unit}"
    return f"{count:.0f} bytes"


def amount(count: float) -> str:
    for unit, step in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= step * 0.9995:
            return f"{count / step:.3g}{unit}"
    return f"{count:.0f}"


def duration(ms: float) -> str:
    return f"{figure(ms / 1000)} s" if ms >= 1000 else f"{figure(ms)} ms"
