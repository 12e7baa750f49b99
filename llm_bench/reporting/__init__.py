"""Results as people read them: the console, report.html, Markdown and JUnit."""
