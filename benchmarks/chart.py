"""Draws the README's chart of whole programs, from their tables in the docs."""

import re
from collections.abc import Iterator
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
CHART = PAGE.with_name("speed.svg")

# Each program that is timed under `torch.compile` too, and then some loops, by name in the tables.
TITLES = {
    "exp_cumsum (8192, 8192)": "exp, then cumsum",
    "count_positive 67108864": "a running count of positives",
    "ray_weights (262144, 192)": "NeRF's weights along rays",
    "spline_knots (65536, 64, 8)": "a spline's knots, in rows of 8",
    "expert_slots 262144": "slots in a mixture of experts",
    "min_gru (16, 4096, 1024)": "minGRU",
    "mamba_vjp 8 2048 1536 16": "Mamba's loop and its gradient",
    "spiking_vjp (500, 128, 1024)": "a spiking layer and its gradient",
    "lgssm_filter 256 1000 4 2": "dynamax's Kalman filter",
}
COLOURS = {"jax_scan": "#0072b2", "torch.compile": "#e69f00", "JAX": "#999999"}
WIDTH, LEFT, LONGEST, BAR, GAP = 760, 230, 380, 13, 12  # in pixels


def _text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{content}</text>'


def _bars(row: dict[str, str], top: int) -> Iterator[str]:
    """Each case has a scale of its own, on which its slowest contender fills the width."""
    times = {name: float(row[name].replace(",", "")) for name in COLOURS if row.get(name)}
    for i, (name, time) in enumerate(times.items()):
        y, length = top + i * BAR, max(LONGEST * time / max(times.values()), 1)
        size = f'width="{length:.1f}" height="{BAR - 2}"'
        label = _text(LEFT + length + 5, y + BAR - 4, f"{name} {row[name]}", ' font-size="11"')
        yield f'<rect x="{LEFT}" y="{y}" {size} fill="{COLOURS[name]}"/>{label}'


def _programs(page: str) -> Iterator[dict[str, str]]:
    """Yields the rows of each table of programs. A time under `accelerate` is jax_scan's."""
    for table in re.findall(r"^\| program \|.*?\n\n", page.replace("`", ""), re.M | re.S):
        lines = table.strip().splitlines()
        names, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
        names = [name.replace("accelerate", "jax_scan") for name in names]
        yield from (dict(zip(names, row, strict=True)) for row in rows)


def draw(page: str) -> str:
    rows = {row["program"]: row for row in _programs(page)}
    heading = "Microseconds for a call, each program on its own scale"
    parts, top = [_text(12, 24, heading, ' font-weight="bold"')], 42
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
