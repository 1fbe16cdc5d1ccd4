"""Figures as people read them."""


def percent(share: float) -> str:
    return f"{share * 100:.4g}%"


def span(duration: float) -> str:
    for unit, size in ("d", 86400), ("h", 3600), ("min", 60):
        if duration >= 2 * size or duration == size:
            return f"{duration / size:.3g} {unit}"
    return f"{duration:.3g} s" if duration >= 1 else f"{max(duration, 0) * 1000:.3g} ms"
