"""Results as Markdown."""


def table(header, rows):
    """Print a Markdown table, each row as soon as it is there."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
