"""Reads the docs' tables of recipes, so that each row is sure to have a test."""

from pathlib import Path


def read_documented_recipes(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    rows = text[text.index("| recipe |") :].split("\n\n")[0].splitlines()[2:]
    return [row.split("|")[1].strip() for row in rows]
