"""Draws the README's chart from the JSON that peers.py saved, and prints the table that goes under it."""

import argparse
import json
from pathlib import Path

import figures
from contenders import CONTENDERS
from contenders.report import medians, ratios

ROWS = "stock", "monai", "kornia", "dali", "ffcv", "turboloader", "hand", "memory"
TITLES = {
    "small": "32\N{MULTIPLICATION SIGN}32, crop and flip",
    "eval": "JPEGs, centre crop",
    "train": "JPEGs, resized crop",
    "heavy": "JPEGs, TrivialAugment",
}
NAMES, PANEL, BAR, TOP, ROW = 140, 196, 110, 50, 21
# An image cannot know its page's colours, so these have a contrast of about 4:1 on white and on near-black.
TEXT, PEER, OURS = "#777d86", "#8b949e", "#2f7de1"


def text(x, y, words, colour=TEXT, more=""):
    return f'<text x="{x:.0f}" y="{y}" fill="{colour}"{more}>{words}</text>'


def draw(results):
    panels = {name: medians(each) for name, each in results["workloads"].items()}
    rows = [key for key in ROWS if any(key in rates for rates in panels.values())]
    bold = ' font-weight="600"'
    parts = [text(0, 14, f"Samples a second on {results['cores']} cores. Each panel has its own scale.")]
    for column, name in enumerate(panels):
        parts.append(text(NAMES + column * PANEL, TOP - 10, TITLES[name], more=bold))
    for row, key in enumerate(rows):
        y = TOP + row * ROW
        ink, fill, weight = (OURS, OURS, bold) if key == "memory" else (TEXT, PEER, "")
        parts.append(text(0, y + 12, CONTENDERS[key].title.removesuffix(", memory"), ink, weight))
        for column, rates in enumerate(panels.values()):
            x = NAMES + column * PANEL
            if key not in rates:
                parts.append(text(x, y + 12, "\N{EN DASH}"))
                continue
            width = max(1, BAR * rates[key] / max(rates.get(each, 0) for each in rows))
            parts.append(f'<rect x="{x}" y="{y}" width="{width:.1f}" height="15" fill="{fill}"/>')
            parts.append(text(x + width + 4, y + 12, f"{float(f'{rates[key]:.3g}'):,.0f}", ink, weight))
    width, height = NAMES + len(panels) * PANEL, TOP + len(rows) * ROW
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    font = 'font-family="Helvetica, Arial, sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *parts, "</svg>\n"])


def headline(results):
    columns = [ratios(medians(each)) for each in results["workloads"].values()]
    rows = [[name, *(column[name] for column in columns)] for name in list(columns[0])[:2]]
    return figures.table(["", *(TITLES[name] for name in results["workloads"])], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, nargs="?", default=Path("build/peers.json"))
    parser.add_argument("-o", "--output", type=Path, default=Path(__file__).parents[1] / "docs" / "peers.svg")
    options = parser.parse_args()
    results = json.loads(options.json.read_text())
    options.output.write_text(draw(results))
    print(headline(results))


if __name__ == "__main__":
    main()
