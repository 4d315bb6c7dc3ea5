"""Draws the README's chart from the table that `python -m benchmarks --write` keeps in the docs."""

from collections.abc import Iterator
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
CHART = PAGE.with_name("speed.svg")
MARKER = "<!-- Written by python -m benchmarks -->"

# A large case of each function, by its name in the table.
TITLES = {
    "cumsum (268435456,) 0": "cumsum of 2^28",
    "cumsum (8192, 8192) 1": "cumsum of (8192, 8192)",
    "by_key 67108864 100": "scan_by_key of 2^26",
    "recurrence_vjp (16, 4096, 1024) 1": "linear_recurrence and gradient",
    "assoc_matmul 1048576 2": "associative_scan, 2^20 matrices",
    "argsort (4096, 4096) 1": "argsort of (4096, 4096)",
    "argsort (67108864,) 0": "argsort of 2^26",
    "top_k (64, 131072) 50": "top_k, 50 of (64, 131072)",
    "nonzero 67108864": "nonzero of 2^26",
    "searchsorted 1048576 1048576": "searchsorted, 2^20 in 2^20",
}
COLOURS = {"jax_scan": "#0072b2", "CUB": "#009e73", "PyTorch": "#e69f00", "JAX": "#999999"}
WIDTH, LEFT, LONGEST, BAR, GAP = 760, 230, 380, 13, 12  # in pixels


def _text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{content}</text>'


def _bars(row: dict[str, str], top: int) -> Iterator[str]:
    """Each case has a scale of its own, on which its slowest contender fills the width."""
    times = {name: float(row[name].replace(",", "")) for name in COLOURS if row[name]}
    for i, (name, time) in enumerate(times.items()):
        y, length = top + i * BAR, max(LONGEST * time / max(times.values()), 1)
        size = f'width="{length:.1f}" height="{BAR - 2}"'
        label = _text(LEFT + length + 5, y + BAR - 4, f"{name} {row[name]}", ' font-size="11"')
        yield f'<rect x="{LEFT}" y="{y}" {size} fill="{COLOURS[name]}"/>{label}'


def draw(page: str) -> str:
    machine, _, head, _, *lines = page.partition(MARKER)[2].strip().splitlines()
    names, *cells = ([cell.strip() for cell in line.split("|")[1:-1]] for line in (head, *lines))
    rows = {row[0]: dict(zip(names, row, strict=True)) for row in cells}
    heading = "Device time in microseconds, each case on its own scale"
    parts = [
        _text(12, 24, heading, ' font-weight="bold"'),
        _text(12, 42, machine, ' font-size="11"'),
    ]
    top = 60
    for case, title in TITLES.items():
        bars = list(_bars(rows[case], top))
        parts += [
            _text(LEFT - 10, top + len(bars) * BAR / 2 + 3, title, ' text-anchor="end"'),
            *bars,
        ]
        top += len(bars) * BAR + GAP
    frame = f'width="{WIDTH}" height="{top}"'
    style = 'font-family="sans-serif" font-size="13" fill="#222"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {frame} {style}>'
    return "\n".join([opening, f'<rect {frame} fill="#fff"/>', *parts, "</svg>", ""])


def main() -> None:
    CHART.write_text(draw(PAGE.read_text()))


if __name__ == "__main__":
    main()
