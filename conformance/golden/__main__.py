"""`python -m conformance.golden [family ...]` writes the golden vectors again from the oracles."""

import argparse

from . import families, regenerate


def main():
    known = list(families())
    parser = argparse.ArgumentParser(prog="python -m conformance.golden", description=__doc__)
    parser.add_argument("family", nargs="*", help=f"any of {', '.join(known)}; all by default")
    chosen = parser.parse_args().family or known
    if unknown := set(chosen) - set(known):
        parser.error(f"unknown family {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    for family in chosen:
        paths = regenerate(family)
        print(f"{family}: {len(paths)} files, {sum(path.stat().st_size for path in paths)} bytes")


if __name__ == "__main__":
    main()
