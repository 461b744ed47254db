"""Gives the site the files outside this folder that the manual links to, and each command's own help."""

import argparse
import importlib
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from optplan.cli.main import COMMANDS

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path in [*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("examples/*.py")]:
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "changelog.md", content=changelog.replace("](docs/", "](")))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """The pages' links are written for a clone, in which these files are one folder further up."""
    markdown = re.sub(r"\.\./(?=(notebooks|examples)/)", "", markdown).replace("../CHANGELOG.md", "changelog.md")
    return re.sub("<!-- every command's help -->", lambda _: "\n".join(map(_help, COMMANDS)), markdown)


def _help(command: str) -> str:
    parser = argparse.ArgumentParser(prog=f"optplan {command}")
    importlib.import_module(f"optplan.cli.{command}").add_arguments(parser)
    return f"### `optplan {command}`\n\n```text\n{parser.format_help()}```\n"
