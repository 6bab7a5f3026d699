"""Views of a result: text, HTML and SARIF."""
