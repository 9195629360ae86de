"""A scan's folder: a run folder for each search, the record of those that are finished, and the results."""

import csv
import json
import re
from pathlib import Path
from typing import Any

from funnel_bo._support import storage
from funnel_bo.runs.scan import visits
from funnel_bo.runs.scan.result import ScanResult
from funnel_bo.structure.writing import write_structures

_FILES = ("scan.zip", "summary.json", "lowest.extxyz", "energies.csv", "figure.png", "settings.json")


def earlier_scan(folder: Path, resume: bool) -> storage.Tree | None:
    held = [name for name in _FILES if (folder / name).exists()]
    if held and not (resume and held[0] == "scan.zip"):
        advice = "resume it or choose another folder" if held[0] == "scan.zip" else "choose another folder"
        raise ValueError(f"{folder} already holds results ({held[0]}); {advice}")
    return storage.load(folder / "scan.zip", visits.FORMAT) if held else None


def visit_folder(folder: Path, composition: str, is_repeat: bool) -> Path:
    return folder / (re.sub(r"[^\w()]", "", composition) + "-again" * is_repeat)


def write_record(folder: Path, settings: dict[str, Any], done: list[visits.Visit]) -> None:
    storage.save(folder / "scan.zip", visits.FORMAT, visits.as_tree(settings, done))


def write_result(folder: Path, result: ScanResult) -> None:
    from funnel_bo.runs.scan.figure import draw

    summary = result.summary()
    write_structures(folder / "lowest.extxyz", [point.atoms for point in result.points])
    with storage.replacing(folder / "summary.json") as scratch:
        scratch.write_text(json.dumps(summary, indent=2) + "\n")
    with storage.replacing(folder / "energies.csv") as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, list(summary["points"][0]))
        table.writeheader()
        table.writerows(summary["points"])
    storage.save_figure(draw(result), folder / "figure.png")
