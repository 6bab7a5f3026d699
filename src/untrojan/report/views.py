"""The views that a result reaches through its own methods."""

from untrojan.report.folder import write_folder
from untrojan.report.html import embedded
from untrojan.report.text import summary

__all__ = ["embedded", "summary", "write_folder"]
