"""How long it takes before anything happens."""

from pathlib import Path

from benchmarks.timing import PROGRAM, Row, time_command


def run(data: Path, scratch: Path) -> list[Row]:
    commands = [("--help",), ("contour", "--help"), ("protocols",)]
    return [Row(f"`{' '.join(words)}`", time_command(PROGRAM, *words, repeats=5)) for words in commands]
