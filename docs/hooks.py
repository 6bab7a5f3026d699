"""What the site takes from outside docs/: the changelog, the schema, and the comments beside the results' fields."""

import json
from pathlib import Path

import griffe
from mkdocs.structure.files import File

from untrojan.results.schema import result_schema


def on_files(files, config):
    changelog = Path(config.config_file_path).with_name("CHANGELOG.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "changelog.md", content=changelog.replace("](docs/", "](")))
    files.append(File.generated(config, "result.schema.json", content=json.dumps(result_schema(), indent=2)))
    return files


class CommentsAsDocstrings(griffe.Extension):
    def on_attribute_instance(self, *, node, attr, agent, **_):
        if attr.parent.is_class and "results" in attr.path and not attr.docstring:
            comment = agent.code.splitlines()[node.end_lineno - 1].partition("  # ")[2]
            attr.docstring = griffe.Docstring(comment, parent=attr)
