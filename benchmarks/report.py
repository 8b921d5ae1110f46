"""Results as Markdown tables, and as a plot."""

import statistics


def duration(seconds):
    unit, scale = next(
        (u, s) for u, s in (("s", 1), ("ms", 1e3), ("µs", 1e6)) if seconds * s >= 1 or s > 1e3
    )
    return f"{seconds * scale:.3g} {unit}"


def speed(row):
    interval = row.samples.interval()
    return f"{row.ratio:.2f}x" + (" ({:.2f}-{:.2f})".format(*interval) if interval else "")


def table(*rows):
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def comparison(rows):
    def verdict(row):
        return (
            f"{row.target:.2f}x: {'met' if row.ratio >= row.target else '**missed**'}"
            if row.target
            else ""
        )

    def cells(row):
        times = (
            duration(statistics.median(each)) for each in (row.samples.ours, row.samples.theirs)
        )
        return row.work, row.peer, row.settings, *times, speed(row), verdict(row)

    header = "Work", "Peer", "Its best settings", "Byways", "The peer", "Speed", "Target"
    return table(header, *map(cells, rows))


def parity(curves):
    """`curves` has, for each number of hosts, a row for each amount of work in ms."""
    lines = [("Work per call", *(f"{ms:g} ms" for ms in next(iter(curves.values()))), "0.9x from")]
    for hosts, rows in curves.items():
        enough = [
            ms for ms in rows if all(r.ratio >= 0.9 for other, r in rows.items() if other >= ms)
        ]
        ratios = [f"{row.ratio:.2f}x" for row in rows.values()]
        lines.append((f"{hosts} hosts", *ratios, f"{enough[0]:g} ms" if enough else "not reached"))
    return table(*lines)


def plot(rows, curves, path):
    from matplotlib.figure import Figure

    figure = Figure((13, 6), layout="constrained")
    bars, lines = figure.subplots(1, 2, width_ratios=(1, 1))
    rows = [row for row in rows if row.target][::-1]
    labels = [f"{row.work} / {row.peer}" for row in rows]
    bars.barh(labels, [row.ratio for row in rows], color="#4c78a8")
    for label, row in zip(labels, rows, strict=True):
        bars.text(0.032, label, f"{row.ratio:.2f}x", va="center", color="white", fontsize=8)
    bars.axvline(1, color="gray", linewidth=0.8)
    bars.set(xscale="log", xlim=(0.03, 10), xlabel="speed, as a multiple of the peer's")
    bars.tick_params(axis="y", labelsize=8)
    for hosts, curve in curves.items():
        lines.plot(list(curve), [row.ratio for row in curve.values()], "o-", label=f"{hosts} hosts")
    lines.axhline(1, color="gray", linewidth=0.8)
    top = 1.1 * max(1, *(row.ratio for curve in curves.values() for row in curve.values()))
    lines.set(xscale="log", ylim=(0, top), xlabel="work per call (ms)")
    lines.set(ylabel="speed, as a multiple of multi-controller JAX's")
    lines.legend()
    figure.savefig(path, dpi=110)
