"""Shows results and plans: as tables, Markdown and SVG."""
