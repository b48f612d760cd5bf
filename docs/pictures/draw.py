"""Draws speed.svg and matmul-timeline.svg from the measurements in docs/benchmarks. `make pictures` runs it."""

import json
import math
import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path
from xml.sax.saxutils import escape

PICTURES = Path(__file__).parent
MEASUREMENTS = PICTURES.parent / "benchmarks"
WIDTH, MARGIN, ROW = 880, 16, 17

# A picture has its own background, so it is legible even where the page's colours are not the reader's preferred ones.
STYLE = """
text { font: 12px sans-serif; fill: #1f2328 } .title { font-weight: bold; font-size: 13px } .note { fill: #59636e }
.paper { fill: #ffffff; stroke: #d1d9e0 } .rule { fill: #d1d9e0 } .axis { fill: #59636e }
.blue { fill: #2b7bd6 } .orange { fill: #e07b1a } .green { fill: #2a9d7c } .purple { fill: #9a62d1 }
.grey { fill: #a5adb8 }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .note { fill: #9ea7b3 } .paper { fill: #0d1117; stroke: #3d444d } .rule { fill: #3d444d }
  .axis { fill: #9ea7b3 } .grey { fill: #59636e }
}
"""


def text(x, y, words, kind="", anchor="start"):
    words = escape(re.sub("[\0-\x1f\ud800-\udfff\ufffe\uffff]", " ", words))  # which XML cannot hold
    return f'<text x="{x:.1f}" y="{y:.1f}" class="{kind}" text-anchor="{anchor}">{words}</text>'


def box(x, y, width, height, kind):
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" class="{kind}"/>'


def picture(height, parts):
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}">'
    paper = box(0.5, 0.5, WIDTH - 1, height - 1, "paper")
    return "\n".join([head, f"<style>{STYLE}</style>", paper, *parts, "</svg>\n"])


def require_format(path, header, name):
    if (found := (header.get("format"), header.get("version"))) != (name, 1):
        raise ValueError(f"{path} must be {name} version 1; found {found[0]} version {found[1]}")


# The chart of speeds


def _product(row):
    remarks = [row["dtype"]] * (row["dtype"] != "bf16") + ["bias, ReLU"] * row["bias_relu"]
    return ", ".join(["{M} × {N} × {K}".format(**row), *remarks])


def _attention(row):
    keys = f" × {row['keys']}" * (row["keys"] != row["queries"])
    remarks = ", causal" * row["causal"] + f", keep {row['keep']}" * bool(row["keep"])
    return f"{row['batch'] * row['heads']}, {row['queries']}{keys}, {row['head_size']}{remarks}"


def _backward(row):
    remarks = ", causal" * row["causal"] + ", det." * row["deterministic"]
    return f"{row['batch'] * row['heads']}, {row['tokens']}, {row['head_size']}{remarks}"


# For each column of the chart, its benchmarks: their titles, and how to name a case.
COLUMNS = (
    {
        "attention": ("INT8 attention: B × H, L, D (peers include fp8)", _attention),
        "attention-backward": ("Attention's gradients: B × H, L, D (det. is deterministic)", _backward),
        "int4-linear": ("int4 linear layer: M × N × K", "{M} × {N} × {K}".format_map),
    },
    {
        "linear": ("INT8 linear layer: M × N × K", "{M} × {N} × {K}".format_map),
        "matmul": ("GEMM: M × N × K", _product),
        "rms-norm-linear": ("RMSNorm and projection: M × N × K", "{case}".format_map),
        "rms-norm": ("RMSNorm: M × N", "{M} × {N}".format_map),
    },
)


def ratios(results, name_of):
    """For each case, its fastest peer's time over ours; and the peers. A yardstick, such as a copy, has no error."""
    ours, theirs, peers = {}, defaultdict(list), {}
    for row in results:
        if row["contender"] == "lanewise":
            ours[name_of(row)] = row["microseconds"]
        elif not row["contender"].startswith("lanewise") and row["error"] is not None:
            theirs[name_of(row)].append(row["microseconds"])
            peers[row["contender"].partition(",")[0]] = None
    return {case: min(theirs[case]) / time for case, time in ours.items() if theirs[case]}, list(peers)


def speed(folder):
    panels, devices = {}, {}
    for name, (_, name_of) in (COLUMNS[0] | COLUMNS[1]).items():
        document = json.loads((path := folder / f"{name}.json").read_text("utf-8"))
        require_format(path, document, "lanewise-bench")
        panels[name], devices[document["device"]] = ratios(document["results"], name_of), None
    logs = [math.log2(ratio) for found, _ in panels.values() for ratio in found.values()]
    low, high = min(-1, *logs), max(1, *logs)

    def across(left, ratio):
        return left + 205 + 165 * (math.log2(ratio) - low) / (high - low)

    title = f"Speed relative to the fastest peer, on {' and '.join(devices)}"
    key = "Blue is faster than the peer and orange slower, on a logarithmic scale. Inputs are bf16 unless marked."
    parts, height = [text(MARGIN, 26, title, "title"), text(MARGIN, 44, key, "note")], 0
    for left, column in zip((MARGIN, WIDTH / 2 + MARGIN / 2), COLUMNS, strict=True):
        y = 76
        for name, (heading, _) in column.items():
            (found, peers), one = panels[name], across(left, 1)
            parts.append(text(left, y, heading, "title"))
            for line in textwrap.wrap(f"against {', '.join(peers)}", 60):
                parts.append(text(left, y := y + 16, line, "note"))
            top, y = y + 8, y + 8 + ROW * len(found)
            for tick in (2.0**n for n in range(math.ceil(low), math.floor(high) + 1)):
                parts.append(box(across(left, tick) - 0.5, top, 1, y - top, "axis" if tick == 1 else "rule"))
                parts.append(text(across(left, tick), y + 13, f"{tick:g}×", "note", "middle"))
            for i, (case, ratio) in enumerate(found.items()):
                x, row = across(left, ratio), top + ROW * i
                parts.append(text(left + 196, row + 13, case, anchor="end"))
                parts.append(box(min(x, one), row + 3, abs(x - one), ROW - 6, "blue" if ratio >= 1 else "orange"))
                parts.append(text(left + 410, row + 13, f"{ratio:.2f}", anchor="end"))
            y += 42
        height = max(height, y - 16)
    return picture(height, parts)


# The GEMM's timeline

COLOURS = {
    "wait for an empty stage": "grey",
    "TMA load": "green",
    "wait for a full stage": "orange",
    "MMA": "blue",
    "store a subtile": "purple",
    "epilogue": "purple",
}
BEFORE, AFTER = 5, 7  # microseconds that are shown around the end of the first tile


def timeline(path):
    """The first block's producer and a warp of each consumer, as they go from one tile to the next."""
    trace = json.loads(path.read_text("utf-8"))
    require_format(path, trace.get("otherData", {}), "lanewise-timeline")
    if trace["otherData"]["unit"] != "microseconds":
        raise ValueError(f"{path} is from the simulator")
    events = [event for event in trace["traceEvents"] if event["pid"] == 1]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    tracks = {tid: name for tid, name in tracks.items() if int(re.search(r"warp (\d+)", name)[1]) % 4 == 0}
    spans = [event for event in events if event["ph"] == "X" and event["tid"] in tracks]
    first = math.floor(min(span["ts"] for span in spans if span["name"] == "epilogue")) - BEFORE
    last = first + BEFORE + AFTER

    def across(time):
        return 135 + (WIDTH - 135 - 2 * MARGIN) * (min(max(time, first), last) - first) / (last - first)

    device, bottom = trace["otherData"]["launches"][0]["device"], 40 + 30 * len(tracks)
    parts = [text(MARGIN, 26, f"One block of the GEMM between two tiles, on {device}", "title")]
    for time in range(first, last + 1, 2):
        parts.append(box(across(time) - 0.5, 40, 1, bottom - 40, "rule"))
        parts.append(text(across(time), bottom + 14, f"{time} µs", "note", "middle"))
    for i, (tid, name) in enumerate(reversed(tracks.items())):
        parts.append(text(125, 59 + 30 * i, name, anchor="end"))
        for span in spans:
            start, end = across(span["ts"]), across(span["ts"] + span["dur"])
            if span["tid"] == tid and end > start:
                parts.append(box(start, 44 + 30 * i, end - start, 22, COLOURS[span["name"]]))
    x = 135
    for colour in dict.fromkeys(COLOURS.values()):
        label = ", ".join(name for name in COLOURS if COLOURS[name] == colour)
        parts += [box(x, bottom + 28, 12, 12, colour), text(x + 17, bottom + 38, label)]
        x += 40 + 6.2 * len(label)
    return picture(bottom + 54, parts)


def pictures():
    return {"speed.svg": speed(MEASUREMENTS), "matmul-timeline.svg": timeline(MEASUREMENTS / "matmul-timeline.json")}


if __name__ == "__main__":
    try:
        for name, svg in pictures().items():
            (PICTURES / name).write_text(svg, "utf-8")
    except (OSError, ValueError) as error:
        sys.exit(str(error))
